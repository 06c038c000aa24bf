use std::{collections::VecDeque, io::IoSlice, ops::Range};

use bytes::{Buf, Bytes};

/// Neighbours below this size are joined, so that a drip of tiny frames cannot cost
/// more in handles than in bytes.
const TINY: usize = 512;

/// A message as the chunks in which it arrived. Cloning, splitting and sending share
/// the chunks' memory.
#[derive(Clone, Debug, Default)]
pub struct Rope {
    /// Never holds an empty chunk.
    chunks: VecDeque<Bytes>,
    len: usize,
}

impl Rope {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn chunks(&self) -> impl Iterator<Item = &Bytes> {
        self.chunks.iter()
    }

    pub(crate) fn chunk_at(&self, index: usize) -> Option<&[u8]> {
        self.chunks.get(index).map(|chunk| &chunk[..])
    }

    pub fn push(&mut self, chunk: Bytes) {
        self.len += chunk.len();
        match self.chunks.back_mut() {
            _ if chunk.is_empty() => {}
            Some(last) if last.len() < TINY && chunk.len() < TINY => {
                *last = [&last[..], &chunk[..]].concat().into();
            }
            _ => self.chunks.push_back(chunk),
        }
    }

    pub fn push_front(&mut self, chunk: Bytes) {
        if !chunk.is_empty() {
            self.len += chunk.len();
            self.chunks.push_front(chunk);
        }
    }

    pub fn append(&mut self, mut other: Rope) {
        self.len += other.len;
        self.chunks.append(&mut other.chunks);
    }

    /// Removes and returns the first `len` bytes, or all of them if there are fewer.
    pub fn split_to(&mut self, len: usize) -> Rope {
        if len >= self.len {
            return std::mem::take(self);
        }
        let mut head = Rope::default();
        while let Some(mut chunk) = self.chunks.pop_front() {
            if head.len + chunk.len() > len {
                head.push(chunk.split_to(len - head.len));
                self.chunks.push_front(chunk);
                break;
            }
            head.push(chunk);
        }
        self.len -= len;
        head
    }

    pub fn replace(&mut self, range: Range<usize>, with: Bytes) {
        let mut head = self.split_to(range.start);
        self.split_to(range.len());
        head.push(with);
        head.append(std::mem::take(self));
        *self = head;
    }

    /// Joins the chunks. For control messages, never for tensors.
    pub fn to_bytes(&self) -> Bytes {
        self.clone().copy_to_bytes(self.len)
    }
}

impl From<Bytes> for Rope {
    fn from(chunk: Bytes) -> Self {
        let mut rope = Rope::default();
        rope.push(chunk);
        rope
    }
}

impl From<Vec<u8>> for Rope {
    fn from(bytes: Vec<u8>) -> Self {
        Bytes::from(bytes).into()
    }
}

impl Buf for Rope {
    fn remaining(&self) -> usize {
        self.len
    }

    fn chunk(&self) -> &[u8] {
        self.chunk_at(0).unwrap_or_default()
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        for (slice, chunk) in slices.iter_mut().zip(&self.chunks) {
            *slice = IoSlice::new(chunk);
        }
        slices.len().min(self.chunks.len())
    }

    fn advance(&mut self, mut count: usize) {
        self.len -= count;
        while let Some(front) = self.chunks.front_mut() {
            if count < front.len() {
                return front.advance(count);
            }
            count -= front.len();
            self.chunks.pop_front();
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Splits `bytes` into chunks of the given sizes in rotation, none of them joined.
    pub(crate) fn split(bytes: &[u8], sizes: &[usize]) -> Rope {
        let mut rest = Bytes::copy_from_slice(bytes);
        let mut rope = Rope::default();
        for &size in sizes.iter().cycle() {
            if rest.is_empty() {
                break;
            }
            rope.append(rest.split_to(size.min(rest.len())).into());
        }
        rope
    }

    #[test]
    fn large_chunks_are_shared_and_not_copied() {
        let chunk = Bytes::from(vec![7; 4096]);
        let mut rope = Rope::from(b"head".to_vec());
        rope.push(chunk.clone());
        let mut copy = rope.clone();
        copy.split_to(4);
        assert_eq!(copy.chunk().as_ptr(), chunk.as_ptr());
    }

    #[test]
    fn a_drip_of_single_bytes_makes_few_chunks() {
        let mut rope = Rope::default();
        (0..10_000).for_each(|_| rope.push(Bytes::from_static(b"x")));
        assert_eq!(rope.len(), 10_000);
        assert_eq!(rope.chunks().count(), 10_000usize.div_ceil(TINY));
    }

    #[test]
    fn replaces_a_range_across_chunks() {
        let mut rope = split(b"timeout: 123456, rest", &[4]);
        rope.replace(9..15, Bytes::from_static(b"7"));
        assert_eq!(rope.to_bytes(), "timeout: 7, rest");
        assert_eq!(rope.len(), 16);
    }
}
