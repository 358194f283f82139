//! Finds the trailers of a gRPC-Web response, which come as the last frame of its body.

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, HeaderName, HeaderValue, header::CONTENT_TYPE};

use crate::rule::GRPC_STATUS;

/// A frame starts with a byte of flags and four of length.
const FRAME_HEAD: usize = 5;
const TRAILERS_FLAG: u8 = 0x80;
/// How much of the trailers is read.
const MAX_TRAILERS: usize = 16 << 10;

#[derive(Debug, Default)]
pub(crate) struct TrailerReader {
    /// For a body in base64, the characters that do not yet make a group of four.
    text: Option<Vec<u8>>,
    head: Vec<u8>,
    /// The bytes that are left of the current frame.
    left: usize,
    /// The frame of trailers, once it has begun.
    trailers: Option<Vec<u8>>,
}

impl TrailerReader {
    /// A reader for the body of a response with these headers, if that is gRPC-Web.
    pub(crate) fn for_response(headers: &HeaderMap) -> Option<Self> {
        let content_type = headers.get(CONTENT_TYPE)?.as_bytes().to_ascii_lowercase();
        let variant = content_type.strip_prefix(b"application/grpc-web")?;
        Some(Self { text: variant.starts_with(b"-text").then(Vec::new), ..Self::default() })
    }

    /// Takes in the next part of the body.
    pub(crate) fn read(&mut self, data: &[u8]) {
        let Some(mut text) = self.text.take() else { return self.read_frames(data) };
        text.extend_from_slice(data);
        // Each part is encoded by itself, so padding may come anywhere.
        for group in text.chunks_exact(4) {
            let mut bytes = [0; 3];
            let length = STANDARD.decode_slice(group, &mut bytes).unwrap_or(0);
            self.read_frames(&bytes[..length]);
        }
        self.text = Some(text.split_off(text.len() / 4 * 4));
    }

    fn read_frames(&mut self, mut data: &[u8]) {
        while !data.is_empty() {
            let wanted = if self.left > 0 { self.left } else { FRAME_HEAD - self.head.len() };
            let part;
            (part, data) = data.split_at(wanted.min(data.len()));
            if self.left > 0 {
                self.left -= part.len();
                if let Some(trailers) = &mut self.trailers {
                    trailers.extend(part.iter().take(MAX_TRAILERS - trailers.len()));
                }
                continue;
            }
            self.head.extend_from_slice(part);
            if let [flags, a, b, c, d] = self.head[..] {
                self.left = u32::from_be_bytes([a, b, c, d]) as usize;
                self.trailers = (flags & TRAILERS_FLAG != 0).then(Vec::new);
                self.head.clear();
            }
        }
    }

    /// The trailers, once their frame is complete, if they have a status.
    pub(crate) fn trailers(&self) -> Option<HeaderMap> {
        let trailers = self.trailers.as_ref().filter(|_| self.left == 0)?;
        let mut lines = trailers.split(|&byte| byte == b'\n');
        if trailers.len() == MAX_TRAILERS {
            // The last line may be cut short, and a part of a number is a smaller number.
            lines.next_back();
        }
        let fields = lines.filter_map(|line| {
            let (name, value) = line.split_at(line.iter().position(|&byte| byte == b':')?);
            let value = HeaderValue::from_bytes(value[1..].trim_ascii());
            HeaderName::from_bytes(name).ok().zip(value.ok())
        });
        let mut map = HeaderMap::new();
        for (name, value) in fields {
            map.try_append(name, value).ok()?;
        }
        map.contains_key(GRPC_STATUS).then_some(map)
    }
}
