use super::ScanError;
use crate::Rope;

/// A read position in a rope, which cannot pass `end`.
#[derive(Clone)]
pub(super) struct Cursor<'a> {
    rope: &'a Rope,
    /// The unread part of the current chunk.
    rest: &'a [u8],
    next_chunk: usize,
    at: usize,
    end: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(rope: &'a Rope, len: usize) -> Self {
        Cursor { rope, rest: &[], next_chunk: 0, at: 0, end: len.min(rope.len()) }
    }

    pub fn at(&self) -> usize {
        self.at
    }

    pub fn remaining(&self) -> usize {
        self.end - self.at
    }

    pub fn malformed(&self, what: &'static str) -> ScanError {
        ScanError::Malformed { what, at: self.at }
    }

    /// The next bytes that lie side by side. Empty only at the end.
    pub fn run(&mut self) -> &'a [u8] {
        if self.rest.is_empty()
            && let Some(chunk) = self.rope.chunk_at(self.next_chunk)
        {
            self.rest = chunk;
            self.next_chunk += 1;
        }
        &self.rest[..self.rest.len().min(self.remaining())]
    }

    pub fn peek(&mut self) -> Option<u8> {
        self.run().first().copied()
    }

    pub fn byte(&mut self) -> Result<u8, ScanError> {
        let byte = self.peek().ok_or_else(|| self.malformed("the data ends early"))?;
        self.consume(1);
        Ok(byte)
    }

    /// Passes `count` bytes of the current run.
    pub fn consume(&mut self, count: usize) {
        self.rest = &self.rest[count..];
        self.at += count;
    }

    /// Skips `len` bytes, and returns a cursor over just those.
    pub fn take(&mut self, len: u64) -> Result<Cursor<'a>, ScanError> {
        if len > self.remaining() as u64 {
            return Err(self.malformed("a field is longer than its message"));
        }
        let part = Cursor { end: self.at + len as usize, ..self.clone() };
        while self.at < part.end {
            let count = self.run().len().min(part.end - self.at);
            self.consume(count);
        }
        Ok(part)
    }

    pub fn into_vec(mut self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.remaining());
        while let run @ [_, ..] = self.run() {
            bytes.extend_from_slice(run);
            self.consume(run.len());
        }
        bytes
    }
}
