//! The values that a request's headers, query and cookies give for a name, in the order sent.

use std::borrow::Cow;

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use http::{HeaderName, header};
use percent_encoding::percent_decode;

use super::view::RequestView;

pub(crate) fn headers<'a>(
    request: &'a RequestView<'_>,
    name: &'a HeaderName,
) -> impl Iterator<Item = &'a [u8]> {
    request.headers().get_all(name).into_iter().map(|value| value.as_bytes().trim_ascii())
}

pub(crate) fn bearer<'a>(request: &RequestView<'a>) -> Option<&'a [u8]> {
    credentials(request, b"bearer")
}

/// The user name. Its Base64 is read as leniently as any handler might read it.
pub(crate) fn basic(request: &RequestView<'_>) -> Option<Vec<u8>> {
    const LENIENT: GeneralPurpose = GeneralPurpose::new(
        &alphabet::STANDARD,
        GeneralPurposeConfig::new()
            .with_decode_allow_trailing_bits(true)
            .with_decode_padding_mode(DecodePaddingMode::Indifferent),
    );
    let mut pair = LENIENT.decode(credentials(request, b"basic")?).ok()?;
    pair.truncate(pair.iter().position(|&byte| byte == b':').unwrap_or(pair.len()));
    Some(pair)
}

/// What follows the scheme in the first `Authorization` header. The scheme's letter case makes no difference.
#[inline]
fn credentials<'a, const N: usize>(
    request: &RequestView<'a>,
    wanted: &[u8; N],
) -> Option<&'a [u8]> {
    let value = request.headers().get(header::AUTHORIZATION)?.as_bytes().trim_ascii();
    let (scheme, token) = value.split_at_checked(N)?;
    let separated = token.first().is_some_and(u8::is_ascii_whitespace);
    (separated && scheme.eq_ignore_ascii_case(wanted)).then(|| token.trim_ascii())
}

pub(crate) fn query<'a>(
    request: &'a RequestView<'_>,
    name: &'a str,
) -> impl Iterator<Item = Cow<'a, str>> {
    let pairs = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
    pairs.filter(move |(key, _)| key == name).map(|(_, value)| value)
}

/// Quotes and percent-encoding are undone, in the name too, as the handler's cookie jar undoes them.
/// Empty values are left out.
pub(crate) fn cookies<'a>(
    request: &'a RequestView<'_>,
    name: &'a str,
) -> impl Iterator<Item = Cow<'a, [u8]>> {
    let lines = request.headers().get_all(header::COOKIE).into_iter();
    lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';')).filter_map(move |pair| {
        let mut halves = pair.splitn(2, |&byte| byte == b'=').map(<[u8]>::trim_ascii);
        let (sent, value) = (halves.next()?, halves.next()?);
        let unquoted = value.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
        let value = unquoted.unwrap_or(value);
        let is_named = sent == name.as_bytes() || percent_decode(sent).eq(name.bytes());
        (is_named && !value.is_empty()).then(|| percent_decode(value).into())
    })
}
