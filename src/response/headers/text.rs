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

    #[inline(always)]
    pub(super) fn push_number(&mut self, number: u64) {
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

#[cfg(test)]
mod tests {
    use super::Text;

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
