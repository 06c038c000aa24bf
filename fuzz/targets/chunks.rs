use bytes::Bytes;
use tidegate_protos::Rope;

/// The first byte gives the size of the chunks into which the rest is cut.
pub fn split(data: &[u8]) -> Option<(&[u8], Rope)> {
    let (&size, rest) = data.split_first()?;
    let mut rope = Rope::default();
    rest.chunks(usize::from(size) + 1)
        .for_each(|chunk| rope.append(Bytes::copy_from_slice(chunk).into()));
    Some((rest, rope))
}
