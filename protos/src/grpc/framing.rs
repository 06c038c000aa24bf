use bytes::{Buf, Bytes};

use crate::Rope;

/// The five bytes before each message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    pub compressed: bool,
    pub len: usize,
}

impl Prefix {
    pub const LEN: usize = 5;

    pub fn parse([flag, len @ ..]: [u8; Self::LEN]) -> Prefix {
        Prefix { compressed: flag != 0, len: u32::from_be_bytes(len) as usize }
    }

    fn peek(rope: &Rope) -> Option<Prefix> {
        let mut bytes = rope.chunks().flatten().copied();
        let mut next = || bytes.next();
        Some(Prefix::parse([next()?, next()?, next()?, next()?, next()?]))
    }
}

/// Puts the prefix before a message, which must be under 4 GiB.
pub fn frame(mut message: Rope, compressed: bool) -> Rope {
    let [a, b, c, d] = (message.len() as u32).to_be_bytes();
    message.push_front(Bytes::copy_from_slice(&[compressed.into(), a, b, c, d]));
    message
}

/// Removes the first message from `received`, once all of it is there.
pub fn take_message(received: &mut Rope) -> Option<(Prefix, Rope)> {
    let prefix =
        Prefix::peek(received).filter(|prefix| received.len() - Prefix::LEN >= prefix.len)?;
    received.advance(Prefix::LEN);
    Some((prefix, received.split_to(prefix.len)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_out_whole_when_bytes_come_singly() {
        let mut wire = frame(b"first".to_vec().into(), false);
        wire.append(frame(Rope::default(), false));
        wire.append(frame(b"third".to_vec().into(), true));

        let (mut received, mut messages) = (Rope::default(), Vec::new());
        while !wire.is_empty() {
            received.append(wire.split_to(1));
            messages.extend(take_message(&mut received).map(|(p, m)| (p.compressed, m.to_bytes())));
        }
        assert_eq!(
            messages,
            [(false, "first".into()), (false, Bytes::new()), (true, "third".into())]
        );
    }
}
