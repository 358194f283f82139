//! Splits lines of columns: the combined format and its kin, Envoy's text, and AWS ALB's.

use std::borrow::Cow;

use memchr::{memchr, memchr2, memmem, memrchr};
use smallvec::SmallVec;

use super::{
    layouts::{ALB, COMBINED, ENVOY, Family, Shape, TRAEFIK_DURATION},
    line::{Line, parse_address},
    mapping::{Field, Mapping, Part, Role, normal_byte},
    summary::Unreadable,
};

const ALB_TYPES: [&[u8]; 6] = [b"http", b"https", b"h2", b"grpcs", b"ws", b"wss"];
/// Columns past this one cannot be named by their number.
const MAX_COLUMNS: usize = 64;

/// What is wanted from each column of one format, under its name and under its number.
struct Layout<'m>(Vec<[Option<&'m Field>; 2]>);

impl<'m> Layout<'m> {
    fn new(names: &[&str], mapping: &'m Mapping) -> Self {
        let fields = |index: usize| {
            let by_name = names.get(index).and_then(|name| mapping.field(name.as_bytes()));
            [by_name, mapping.field((index + 1).to_string().as_bytes())]
        };
        Self((0..MAX_COLUMNS).map(fields).collect())
    }

    fn put<'a>(&self, index: usize, value: &'a [u8], line: &mut Line<'a>) {
        for field in self.0.get(index).into_iter().flatten().flatten() {
            line.put(field, unescape(value));
        }
    }
}

/// The layout of each format of a family, and that of a line which fits none of them.
struct Layouts<'m> {
    family: &'static Family,
    formats: Vec<Layout<'m>>,
    other: Layout<'m>,
}

impl<'m> Layouts<'m> {
    fn new(family: &'static Family, mapping: &'m Mapping) -> Self {
        let layout = |format: &[(&str, Shape)]| {
            let own = format.iter().map(|&(name, _)| name);
            let mut names: Vec<_> = family.shared.iter().copied().chain(own).collect();
            if names.contains(&TRAEFIK_DURATION) {
                names
                    .iter_mut()
                    .filter(|it| **it == "time_local")
                    .for_each(|it| *it = "request_creation_time");
            }
            Layout::new(&names, mapping)
        };
        let formats = family.formats.iter().map(|format| layout(format)).collect();
        Self { family, formats, other: layout(&[]) }
    }

    /// The layout of a line that has the columns `own` after those that the family shares.
    fn find(&self, own: &[Column<'_>]) -> &Layout<'m> {
        let fits = |format: &&[(&str, Shape)]| {
            format.len() <= own.len() && format.iter().zip(own).all(|(it, column)| column.is(it.1))
        };
        self.family.formats.iter().position(fits).map_or(&self.other, |index| &self.formats[index])
    }
}

/// Splits lines of columns.
pub struct Splitter<'m> {
    mapping: &'m Mapping,
    combined: Layouts<'m>,
    envoy: Layouts<'m>,
    alb: Layout<'m>,
    end_of_time: memmem::Finder<'static>,
}

impl<'m> Splitter<'m> {
    pub fn new(mapping: &'m Mapping) -> Self {
        Self {
            mapping,
            combined: Layouts::new(&COMBINED, mapping),
            envoy: Layouts::new(&ENVOY, mapping),
            alb: Layout::new(&ALB, mapping),
            end_of_time: memmem::Finder::new(b"] \""),
        }
    }

    /// Puts the wanted columns of `text` into `line`.
    pub fn split<'a>(&self, text: &'a [u8], line: &mut Line<'a>) -> Result<(), Unreadable> {
        match ALB_TYPES.contains(&split_word(text).0) {
            true => self.split_alb(text, line),
            false => self.split_bracketed(text, line),
        }
    }

    fn split_alb<'a>(&self, text: &'a [u8], line: &mut Line<'a>) -> Result<(), Unreadable> {
        let (mut count, mut has_target) = (0, false);
        for Column { text: mut column, .. } in Columns(text) {
            match ALB.get(count).copied() {
                // The address always ends in a port, and has no brackets if it is IPv6.
                Some("remote_addr") => {
                    column = &column[..memrchr(b':', column).unwrap_or(column.len())];
                }
                Some("target") => has_target = column != b"-",
                Some("actions_executed") if column == b"-" && has_target => {}
                Some("actions_executed") if memmem::find(column, b"forward").is_none() => {
                    return Err(Unreadable::NotForwarded);
                }
                _ => {}
            }
            self.alb.put(count, column, line);
            count += 1;
        }
        ALB.iter()
            .take(count)
            .any(|&name| name == "user_agent")
            .then_some(())
            .ok_or(Unreadable::Format)
    }

    /// Splits a line that has its time in brackets, and then its request in quotes.
    fn split_bracketed<'a>(&self, text: &'a [u8], line: &mut Line<'a>) -> Result<(), Unreadable> {
        // The user's name is the client's own text, with spaces and brackets but no bare quote. So
        // the time is found from the quote that follows it.
        let close = self.end_of_time.find(text).ok_or(Unreadable::Format)?;
        let open = memrchr(b'[', &text[..close]).ok_or(Unreadable::Format)?;
        let time = &text[open + 1..close];
        let (layouts, head, least): (_, &[&[u8]], _) = match &text[..open] {
            [] => (&self.envoy, &[time], "response_code"),
            before => {
                let [address, ident, user] = self.split_client(before, line);
                (&self.combined, &[address, ident, user, time], "body_bytes_sent")
            }
        };
        let shared = layouts.family.shared;
        let mut columns = SmallVec::<[Column<'_>; 24]>::new();
        columns.extend(head.iter().map(|&text| Column { text, is_quoted: false }));
        columns.extend(Columns(&text[close + 2..]));
        if !shared.iter().take(columns.len()).any(|&name| name == least) {
            return Err(Unreadable::Format);
        }
        let own = columns.get(shared.len()..).unwrap_or_default();
        let layout = layouts.find(own);
        for (index, column) in columns.iter().enumerate() {
            layout.put(index, column.text, line);
        }
        self.put_pairs(own, line);
        Ok(())
    }

    /// The address, the identity and the user, from what stands before the combined format's time.
    fn split_client<'a>(&self, text: &'a [u8], line: &mut Line<'a>) -> [&'a [u8]; 3] {
        let (mut address, mut rest) = split_word(text);
        if let (second, after) = split_word(rest)
            && second != b"-"
            && parse_address(second).is_some()
        {
            self.put_named(b"vhost", address, line);
            (address, rest) = (second, after);
        }
        if address.contains(&b',') {
            self.put_named(b"http_x_forwarded_for", address, line);
        }
        let (ident, user) = split_word(rest);
        [address, ident, user.trim_ascii()]
    }

    /// Reads the columns that are written as `rt=0.003`. A client's text must not pass for one, so
    /// text in quotes and a run of cookies such as `a=1; b=2` are left out. A lone cookie without
    /// quotes looks like any pair, so only a flag lets a pair stand in for one of the fixed columns.
    fn put_pairs<'a>(&self, columns: &[Column<'a>], line: &mut Line<'a>) {
        let mut follows_cookie = false;
        for &Column { text, is_quoted } in columns {
            let precedes_cookie = !is_quoted && text.ends_with(b";");
            let is_from_client = is_quoted || follows_cookie || precedes_cookie;
            follows_cookie = precedes_cookie;
            let Some(equals) = memchr(b'=', text).filter(|_| !is_from_client) else { continue };
            let name: Vec<_> = text[..equals].iter().copied().map(normal_byte).collect();
            let Some(value) = Columns(&text[equals + 1..]).next() else { continue };
            for role in self.mapping.field(&name).into_iter().flatten() {
                if let Role::Header { .. }
                | Role::Part { is_from_flag: true, .. }
                | Role::Part { part: Part::Duration | Part::ForwardedFor, .. } = role
                {
                    line.put(&[*role], unescape(value.text));
                }
            }
        }
    }

    fn put_named<'a>(&self, name: &[u8], value: &'a [u8], line: &mut Line<'a>) {
        if let Some(field) = self.mapping.field(name) {
            line.put(field, unescape(value));
        }
    }
}

/// The first word and the rest. A list of addresses such as `a, b` is one word.
fn split_word(text: &[u8]) -> (&[u8], &[u8]) {
    let end = (1..text.len()).find(|&at| text[at] == b' ' && text[at - 1] != b',');
    end.map_or((text, &[]), |end| (&text[..end], text[end..].trim_ascii_start()))
}

#[derive(Clone, Copy)]
struct Column<'a> {
    text: &'a [u8],
    is_quoted: bool,
}

impl Column<'_> {
    fn is(self, shape: Shape) -> bool {
        let is_number = |text: &[u8]| text.iter().all(|it| it.is_ascii_digit() || *it == b'.');
        match (shape, self.is_quoted) {
            (Shape::Any, _) | (Shape::Quoted, true) => true,
            (Shape::Addresses, true) => parse_address(self.text).is_some(),
            (Shape::Number, false) => is_number(self.text),
            (Shape::Bracketed, false) => self.text.starts_with(b"["),
            (Shape::Millis, false) => self.text.strip_suffix(b"ms").is_some_and(is_number),
            _ => false,
        }
    }
}

/// Columns with spaces between them. A column in quotes comes without them, and `name="a b"` whole.
struct Columns<'a>(&'a [u8]);

impl<'a> Iterator for Columns<'a> {
    type Item = Column<'a>;

    fn next(&mut self) -> Option<Column<'a>> {
        let text = self.0.trim_ascii_start();
        let stop = text.iter().position(|&byte| byte == b' ' || byte == b'"');
        let (column, end) = match stop {
            None if text.is_empty() => return None,
            None => (text, text.len()),
            Some(space) if text[space] == b' ' => (&text[..space], space),
            Some(open) => {
                let close = closing_quote(text, open + 1);
                let end = text.len().min(close + 1);
                (if open == 0 { &text[1..close] } else { &text[..end] }, end)
            }
        };
        self.0 = &text[end..];
        Some(Column { text: column, is_quoted: text[0] == b'"' })
    }
}

/// The place of the first quote from `at` on that is not escaped, or the end of a line that was cut.
fn closing_quote(text: &[u8], mut at: usize) -> usize {
    while let Some(found) = text.get(at..).and_then(|rest| memchr2(b'"', b'\\', rest)) {
        if text[at + found] == b'"' {
            return at + found;
        }
        at += found + 2;
    }
    text.len()
}

/// Undoes nginx's `\x22` and Apache's `\"`, `\\` and `\t`.
fn unescape(mut text: &[u8]) -> Cow<'_, [u8]> {
    if memchr(b'\\', text).is_none() {
        return Cow::Borrowed(text);
    }
    let digit = |byte: &u8| char::from(*byte).to_digit(16).map(|digit| digit as u8);
    let mut plain = Vec::with_capacity(text.len());
    loop {
        let (byte, rest) = match text {
            [] => return Cow::Owned(plain),
            [b'\\', b'x', high, low, rest @ ..]
                if let Some((high, low)) = digit(high).zip(digit(low)) =>
            {
                (high << 4 | low, rest)
            }
            [b'\\', b't', rest @ ..] => (b'\t', rest),
            [b'\\', byte @ (b'"' | b'\\'), rest @ ..] | [byte, rest @ ..] => (*byte, rest),
        };
        plain.push(byte);
        text = rest;
    }
}
