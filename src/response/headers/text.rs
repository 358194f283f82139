//! The text of one header field while it is put together.

/// A buffer on the stack that moves to the heap when it is full.
///
/// A field is many short pieces. `SmallVec` makes three calls to add each, which adds a tenth to a request.
pub(super) struct Text {
    stack: [u8; STACK],
    length: usize,
    /// The whole text, once `length` is above `STACK`.
    heap: Vec<u8>,
}

const STACK: usize = 192;

/// A text that many fields have.
#[derive(Debug)]
pub(super) enum Piece {
    Short([u8; 32], u8),
    Long(Box<[u8]>),
}

impl Piece {
    pub(super) fn new(text: &[u8]) -> Self {
        let mut padded = [0; 32];
        let Some(start) = padded.get_mut(..text.len()) else { return Self::Long(text.into()) };
        start.copy_from_slice(text);
        Self::Short(padded, text.len() as u8)
    }
}

impl Text {
    #[inline(always)]
    pub(super) fn new() -> Self {
        Self { stack: [0; STACK], length: 0, heap: Vec::new() }
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.length == 0
    }

    #[inline(always)]
    pub(super) fn push(&mut self, piece: &[u8]) {
        let end = self.length + piece.len();
        match self.stack.get_mut(self.length..end) {
            Some(room) => room.copy_from_slice(piece),
            None => self.push_on_heap(piece),
        }
        self.length = end;
    }

    /// Adds `start`, a number, and perhaps a label and a second number.
    #[inline(always)]
    pub(super) fn push_numbers(
        &mut self,
        start: &Piece,
        first: u64,
        second: Option<(&[u8; 3], u64)>,
    ) {
        let room = self.stack.get_mut(self.length..).and_then(<[u8]>::first_chunk_mut::<64>);
        let is_small = first.max(second.map_or(0, |(_, number)| number)) < 100_000_000;
        let (Some(room), Piece::Short(padded, length), true) = (room, start, is_small) else {
            return self.push_numbers_slowly(start, first, second);
        };
        // Each copy has a fixed size, and so needs no call. The next one overwrites its padding.
        room[..32].copy_from_slice(padded);
        let mut end = usize::from(*length).min(32);
        let (digits, count) = decimal(first);
        room[end..end + 8].copy_from_slice(&digits);
        end += count;
        if let Some((label, number)) = second {
            let (digits, count) = decimal(number);
            room[end..end + 3].copy_from_slice(label);
            room[end + 3..end + 11].copy_from_slice(&digits);
            end += 3 + count;
        }
        self.length += end;
    }

    #[cold]
    fn push_numbers_slowly(&mut self, start: &Piece, first: u64, second: Option<(&[u8; 3], u64)>) {
        let start = match start {
            Piece::Short(padded, length) => &padded[..usize::from(*length)],
            Piece::Long(bytes) => bytes,
        };
        self.push_number(start, first);
        second.into_iter().for_each(|(label, number)| self.push_number(label, number));
    }

    pub(super) fn push_number(&mut self, label: &[u8], number: u64) {
        self.push(label);
        self.push(itoa::Buffer::new().format(number).as_bytes());
    }

    #[cold]
    fn push_on_heap(&mut self, piece: &[u8]) {
        self.heap.extend_from_slice(self.stack.get(..self.length).unwrap_or_default());
        self.heap.extend_from_slice(piece);
    }

    #[inline(always)]
    pub(super) fn bytes(&self) -> &[u8] {
        self.stack.get(..self.length).unwrap_or(&self.heap)
    }
}

/// The digits of a number below 10^8, and how many they are. They are worked out side by side in one word.
#[inline(always)]
fn decimal(number: u64) -> ([u8; 8], usize) {
    let fours = (number / 10_000) | (number % 10_000) << 32;
    let hundreds = (fours * 10_486) >> 20 & 0x7f_0000_007f;
    let twos = hundreds | (fours - 100 * hundreds) << 16;
    let tens = (twos * 103) >> 10 & 0x000f_000f_000f_000f;
    let digits = tens | (twos - 10 * tens) << 8;
    let zeros = (digits | 1 << 56).trailing_zeros() / 8;
    (((digits | 0x3030_3030_3030_3030) >> (8 * zeros)).to_le_bytes(), 8 - zeros as usize)
}

#[cfg(test)]
mod tests {
    use super::{Piece, Text};

    #[test]
    fn numbers_of_any_length_come_out_whole() {
        let powers = (0..20).map(|power| 10u64.pow(power)).flat_map(|power| [power - 1, power]);
        for number in powers.chain(0..20_000).chain((0..100_000_000).step_by(9_973)) {
            let (mut text, start) = (Text::new(), "x".repeat(number as usize % 40));
            for _ in 0..5 {
                text.push_numbers(
                    &Piece::new(start.as_bytes()),
                    number,
                    Some((b";t=", number / 7)),
                );
            }
            assert_eq!(
                text.bytes(),
                format!("{start}{number};t={}", number / 7).repeat(5).as_bytes()
            );
        }
    }

    #[test]
    fn pieces_of_any_length_come_out_whole() {
        for length in 0..250 {
            let (mut text, mut expected) = (Text::new(), Vec::new());
            for byte in b'a'..=b'z' {
                text.push(&vec![byte; length]);
                expected.extend(vec![byte; length]);
                assert_eq!(text.bytes(), expected);
            }
        }
    }
}
