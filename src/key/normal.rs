//! The normal forms of a path, a host and a name, which all their spellings share.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

/// The path with its percent-encoding, empty segments and dot segments resolved.
#[inline]
pub(crate) fn path(path: &str) -> Cow<'_, str> {
    if is_plain_path(path) { path.into() } else { resolve(path) }
}

/// Whether the path has no `%`, and no segment that is empty or starts with a dot. It is then its own normal form.
#[inline]
pub(crate) fn is_plain_path(path: &str) -> bool {
    let mut previous = 0;
    for &byte in path.as_bytes() {
        // Letters and digits, which come after `/`, need only the first comparison.
        if byte <= b'/' && (byte == b'%' || previous == b'/' && byte >= b'.') {
            return false;
        }
        previous = byte;
    }
    previous != b'/' || path.len() == 1
}

fn resolve(path: &str) -> Cow<'_, str> {
    let decoded = Cow::from(percent_decode_str(path));
    let mut normal = Vec::with_capacity(path.len());
    for segment in decoded.split(|&byte| byte == b'/') {
        match segment {
            b"" | b"." => {}
            b".." => normal.truncate(normal.iter().rposition(|&byte| byte == b'/').unwrap_or(0)),
            _ => {
                normal.push(b'/');
                normal.extend_from_slice(segment);
            }
        }
    }
    if normal.is_empty() {
        normal.push(b'/');
    }
    match normal == path.as_bytes() {
        true => path.into(),
        false => String::from_utf8_lossy(&normal).into_owned().into(),
    }
}

/// The text trimmed, and in lower case.
pub(super) fn caseless(text: &[u8]) -> Vec<u8> {
    match str::from_utf8(text) {
        Ok(text) => text.trim().to_lowercase().into(),
        Err(_) => text.trim_ascii().to_ascii_lowercase(),
    }
}

/// The host in lower case, without its port or a final dot.
#[inline]
pub(crate) fn host(host: &str) -> Cow<'_, str> {
    // Between `9` and `a` lie the colon, the capitals and the brackets.
    if !host.ends_with('.') && host.bytes().all(|byte| !(b':'..b'a').contains(&byte)) {
        return host.into();
    }
    // A colon inside brackets belongs to an IPv6 address.
    let last = host.bytes().rposition(|byte| byte == b':' || byte == b']');
    let end = last.filter(|&at| host.as_bytes()[at] == b':').unwrap_or(host.len());
    let host = host[..end].trim_end_matches('.');
    match host.bytes().any(|byte| byte.is_ascii_uppercase()) {
        true => host.to_ascii_lowercase().into(),
        false => host.into(),
    }
}
