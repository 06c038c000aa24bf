//! zstd. Each message is compressed alone, so that it can be retried, and so that no tenant's data
//! shares a dictionary with another's.

use std::{
    cell::RefCell,
    hash::{BuildHasher, Hash},
    io::{self, Write},
    sync::atomic::{AtomicU8, Ordering::Relaxed},
};

use bytes::{Buf, Bytes};
use tidegate_protos::{
    Rope,
    compression::{Inflate, InflateError},
    grpc::{frame, take_message},
};
use zstd::zstd_safe::{
    CCtx, DCtx, DParameter, InBuffer, OutBuffer, ResetDirective, get_error_name,
    get_frame_content_size,
};

use crate::base::tasks::compute;

/// Higher levels gain little on tensors, at half the speed.
const LEVEL: i32 = 1;
/// zstd's own block.
const SLICE: usize = 128 * 1024;
/// Below this, the frame costs what it saves.
const SMALLEST: usize = 256;
/// One part in so many. Dense floats lose about a tenth, from their exponents, and take the longest.
const LEAST_GAIN: usize = 5;
/// Twice what that level uses. It bounds what a message can make its reader allocate.
const LARGEST_WINDOW_LOG: u32 = 20;
/// A kind that keeps failing to shrink is tried once in 2 to the power of this many messages.
const MOST_FAILURES: u8 = 5;
/// A context takes longer to set up than a small message takes to compress.
const KEPT_CONTEXTS: usize = 4;
/// Kinds are told apart by a hash. Two that collide only compress less.
const KINDS: usize = 4096;

thread_local! {
    static PACKING: RefCell<Vec<CCtx<'static>>> = const { RefCell::new(Vec::new()) };
    static UNPACKING: RefCell<Vec<DCtx<'static>>> = const { RefCell::new(Vec::new()) };
}

fn keep<T>(kept: &mut Vec<T>, context: T) {
    kept.push(context);
    kept.truncate(KEPT_CONTEXTS);
}

/// Messages of one kind, such as one tenant's to one model, are expected to shrink alike.
pub fn kind_of(names: impl Hash) -> usize {
    foldhash::quality::FixedState::default().hash_one(names) as usize
}

/// Compresses the kinds of message that shrink.
pub struct Packer {
    /// By kind: failures in a row, and messages to pass over.
    kinds: [(AtomicU8, AtomicU8); KINDS],
}

impl Default for Packer {
    fn default() -> Self {
        Packer { kinds: std::array::from_fn(|_| Default::default()) }
    }
}

impl Packer {
    /// Takes and gives gRPC messages with their prefixes.
    pub async fn pack(&self, kind: usize, mut framed: Rope) -> Rope {
        let mut packed = Rope::default();
        while let Some((prefix, message)) = take_message(&mut framed) {
            let smaller = if prefix.compressed { None } else { self.shrink(kind, &message).await };
            let is_compressed = prefix.compressed || smaller.is_some();
            packed.append(frame(smaller.unwrap_or(message), is_compressed));
        }
        packed
    }

    async fn shrink(&self, kind: usize, message: &Rope) -> Option<Rope> {
        let (failures, to_pass) = &self.kinds[kind % KINDS];
        if message.len() < SMALLEST
            || to_pass.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok()
        {
            return None;
        }
        let own = message.clone();
        let packed = compute(own.len(), move || compress(&own)).await.ok()?;
        let has_shrunk = packed.len() < message.len() - message.len() / LEAST_GAIN;
        let count = if has_shrunk { 0 } else { (failures.load(Relaxed) + 1).min(MOST_FAILURES) };
        failures.store(count, Relaxed);
        to_pass.store((1 << count) - 1, Relaxed);
        has_shrunk.then(|| packed.into())
    }
}

fn compress(message: &Rope) -> io::Result<Vec<u8>> {
    let mut context = PACKING.with_borrow_mut(Vec::pop).unwrap_or_default();
    let mut encoder = zstd::Encoder::with_context(Vec::new(), &mut context);
    encoder.set_parameter(zstd::zstd_safe::CParameter::CompressionLevel(LEVEL))?;
    encoder.include_checksum(true)?;
    encoder.set_pledged_src_size(Some(message.len() as u64))?;
    message.chunks().try_for_each(|chunk| encoder.write_all(chunk))?;
    let packed = encoder.finish()?;
    PACKING.with_borrow_mut(|kept| keep(kept, context));
    Ok(packed)
}

#[derive(Default)]
pub struct Unpacker {
    context: Option<DCtx<'static>>,
    produced: usize,
    ended: bool,
}

impl Inflate for Unpacker {
    fn next_slice(&mut self, input: &mut Bytes) -> Result<Option<Bytes>, InflateError> {
        if self.ended && input.is_empty() {
            return Ok(None);
        } else if self.ended {
            return Err(InflateError::Corrupt("bytes follow its end".into()));
        }
        let corrupt = |code| InflateError::Corrupt(get_error_name(code).into());
        let context = match &mut self.context {
            Some(context) => context,
            none => {
                let context = none.insert(UNPACKING.with_borrow_mut(Vec::pop).unwrap_or_default());
                context.reset(ResetDirective::SessionOnly).map_err(corrupt)?;
                context
                    .set_parameter(DParameter::WindowLogMax(LARGEST_WINDOW_LOG))
                    .map_err(corrupt)?;
                context
            }
        };
        let mut output = Vec::with_capacity((self.produced + 16 * input.len()).clamp(1024, SLICE));
        let mut source = InBuffer::around(&input[..input.len().min(SLICE)]);
        let expected = context.decompress_stream(&mut OutBuffer::around(&mut output), &mut source);
        let consumed = source.pos();
        input.advance(consumed);
        (self.ended, self.produced) =
            (expected.map_err(corrupt)? == 0, self.produced + output.len());
        if let Some(context) = self.context.take_if(|_| self.ended) {
            UNPACKING.with_borrow_mut(|kept| keep(kept, context));
        }
        output.shrink_to_fit();
        Ok((consumed > 0 || !output.is_empty()).then(|| output.into()))
    }

    fn has_ended(&self) -> bool {
        self.ended
    }
}

/// Inflates a whole message of at most `limit` bytes.
pub async fn unpack(packed: Rope, limit: usize) -> Result<Rope, InflateError> {
    // zstd refuses a message that outgrows its declared size.
    let declared = get_frame_content_size(packed.chunk()).ok().flatten().unwrap_or(u64::MAX);
    let work = packed.len().max(declared as usize);
    compute(work, move || Unpacker::default().whole(&packed, limit)).await
}

#[cfg(feature = "fuzzing")]
pub fn fuzz(data: &[u8]) {
    let (mut unpacker, mut input) = (Unpacker::default(), Bytes::copy_from_slice(data));
    let slices = std::iter::from_fn(|| unpacker.next_slice(&mut input).ok().flatten());
    assert!(slices.take(16).all(|slice| slice.len() <= SLICE));
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;

    fn noise(len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        SmallRng::seed_from_u64(1).fill_bytes(&mut bytes);
        bytes
    }

    fn sparse(len: usize) -> Vec<u8> {
        [noise(len / 10), vec![0; len - len / 10]].concat()
    }

    /// Whether it was compressed, and the message as it is on the wire.
    async fn send(packer: &Packer, kind: usize, bytes: &[u8]) -> (bool, Rope) {
        let mut framed = packer.pack(kind, frame(bytes.to_vec().into(), false)).await;
        take_message(&mut framed).map(|(prefix, message)| (prefix.compressed, message)).unwrap()
    }

    #[tokio::test]
    async fn a_message_arrives_bit_for_bit_whatever_its_size_and_chunks() {
        for len in [SMALLEST, 5000, SLICE, SLICE + 1, 3_000_000] {
            let (is_compressed, mut packed) = send(&Packer::default(), 0, &sparse(len)).await;
            assert!(is_compressed && packed.len() < len / 4);
            let mut pieces = Rope::default();
            while !packed.is_empty() {
                pieces.append(packed.split_to(1 + pieces.len() / 3));
            }
            assert_eq!(unpack(pieces, len).await.unwrap().to_bytes(), sparse(len));
        }
    }

    #[tokio::test]
    async fn a_kind_that_does_not_shrink_is_sent_as_it_is_until_a_sample_does() {
        let packer = Packer::default();
        for _ in 0..100 {
            let (is_compressed, message) = send(&packer, 1, &noise(1000)).await;
            assert!(!is_compressed && message.to_bytes() == noise(1000));
        }
        assert!(send(&packer, 2, &sparse(1000)).await.0);
        let mut passed_over = 0;
        while !send(&packer, 1, &sparse(1000)).await.0 {
            passed_over += 1;
        }
        assert!((1..32).contains(&passed_over));
        assert!(send(&packer, 1, &sparse(1000)).await.0);
    }

    #[tokio::test]
    async fn each_fault_is_named() {
        let packed = send(&Packer::default(), 0, &sparse(300_000)).await.1.to_bytes().to_vec();
        let fault = async |bytes: Vec<u8>, limit| unpack(bytes.into(), limit).await.unwrap_err();
        assert_eq!(fault(packed.clone(), 299_999).await, InflateError::TooLarge(299_999));
        assert_eq!(
            fault(packed[..packed.len() - 1].into(), usize::MAX).await,
            InflateError::Truncated
        );
        let mut flipped = packed.clone();
        flipped[1000] ^= 1;
        let wide = zstd::encode_all(&sparse(3_000_000)[..], 9).unwrap();
        for bytes in [flipped, b"plain text".into(), [&packed[..], b"x"].concat(), wide] {
            assert!(matches!(fault(bytes, usize::MAX).await, InflateError::Corrupt(_)));
        }
    }
}
