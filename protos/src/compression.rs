//! gzip and deflate, which mean the same in gRPC and HTTP.

use std::io::{self, Write};

use bytes::{Buf, Bytes};
use flate2::{Compression, Decompress, FlushDecompress, write};

use crate::Rope;

const GZIP_MAGIC: u8 = 0x1f;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Gzip,
    /// zlib-wrapped.
    Deflate,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("Unsupported compression type")]
pub struct UnknownEncoding;

impl Encoding {
    /// Reads `grpc-encoding` or `content-encoding`.
    pub fn from_header(value: Option<&http::HeaderValue>) -> Result<Option<Self>, UnknownEncoding> {
        match value.map(http::HeaderValue::as_bytes) {
            None | Some(b"identity" | b"") => Ok(None),
            Some(b"gzip") => Ok(Some(Encoding::Gzip)),
            Some(b"deflate") => Ok(Some(Encoding::Deflate)),
            Some(_) => Err(UnknownEncoding),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Encoding::Gzip => "gzip",
            Encoding::Deflate => "deflate",
        }
    }

    pub fn compress(self, mut data: Rope) -> io::Result<Vec<u8>> {
        let mut copy = |sink: &mut dyn Write| io::copy(&mut (&mut data).reader(), sink);
        match self {
            Encoding::Gzip => {
                let mut encoder = write::GzEncoder::new(Vec::new(), Compression::default());
                copy(&mut encoder).and_then(|_| encoder.finish())
            }
            Encoding::Deflate => {
                let mut encoder = write::ZlibEncoder::new(Vec::new(), Compression::default());
                copy(&mut encoder).and_then(|_| encoder.finish())
            }
        }
    }
}

/// Inflates a whole message of at most `limit` bytes.
pub fn inflate(data: &Rope, limit: usize) -> Result<Rope, InflateError> {
    Inflater::default().whole(data, limit)
}

/// Inflates in slices, so that the caller can account for memory and yield between them.
pub trait Inflate: Send + Sync {
    /// Consumes some of `input` for one slice of output. `None` asks for more input.
    fn next_slice(&mut self, input: &mut Bytes) -> Result<Option<Bytes>, InflateError>;

    fn has_ended(&self) -> bool;

    fn finish(&self) -> Result<(), InflateError> {
        if self.has_ended() { Ok(()) } else { Err(InflateError::Truncated) }
    }

    /// Inflates until the input ends, or the output is past `room` by at most one slice.
    fn fill(&mut self, room: usize, input: &mut Bytes) -> Result<Rope, InflateError> {
        let mut output = Rope::default();
        while output.len() <= room
            && let Some(slice) = self.next_slice(input)?
        {
            output.push(slice);
        }
        Ok(output)
    }

    fn whole(&mut self, data: &Rope, limit: usize) -> Result<Rope, InflateError> {
        let mut inflated = Rope::default();
        for mut chunk in data.chunks().cloned() {
            let more = self.fill(limit - inflated.len(), &mut chunk)?;
            more.chunks().for_each(|slice| inflated.push(slice.clone()));
            if inflated.len() > limit {
                return Err(InflateError::TooLarge(limit));
            }
        }
        self.finish().map(|()| inflated)
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InflateError {
    #[error("the compressed data is corrupt: {0}")]
    Corrupt(String),
    #[error("the compressed data ends early")]
    Truncated,
    #[error("the data inflates to more than {0} bytes")]
    TooLarge(usize),
}

/// Like Triton, it tells gzip from deflate by the data and not by the header.
#[derive(Default)]
pub struct Inflater {
    state: Option<Decompress>,
    ended: bool,
}

impl Inflater {
    pub const SLICE: usize = 64 * 1024;
}

impl Inflate for Inflater {
    fn next_slice(&mut self, input: &mut Bytes) -> Result<Option<Bytes>, InflateError> {
        if self.ended {
            return match input.is_empty() {
                true => Ok(None),
                false => Err(InflateError::Corrupt("bytes follow its end".into())),
            };
        }
        let state = match (&mut self.state, input.first()) {
            (Some(state), _) => state,
            (None, None) => return Ok(None),
            (state, Some(&GZIP_MAGIC)) => state.insert(Decompress::new_gzip(15)),
            (state, Some(_)) => state.insert(Decompress::new(true)),
        };
        // The room is zeroed first, which for a small message would cost more than inflating it.
        let expected = (state.total_out() as usize).saturating_add(4 * input.len());
        let mut output = Vec::with_capacity(expected.clamp(1024, Self::SLICE));
        let before = state.total_in();
        let status = state
            .decompress_vec(input, &mut output, FlushDecompress::None)
            .map_err(|error| InflateError::Corrupt(error.to_string()))?;
        let consumed = (state.total_in() - before) as usize;
        input.advance(consumed);
        self.ended = status == flate2::Status::StreamEnd;
        output.shrink_to_fit();
        Ok((consumed > 0 || !output.is_empty()).then(|| output.into()))
    }

    fn has_ended(&self) -> bool {
        self.ended
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rope::tests::split;

    fn sample() -> Vec<u8> {
        (0..300_000u32).map(|n| (n.wrapping_mul(n) >> 9) as u8).collect()
    }

    #[test]
    fn inflates_whatever_the_chunking() {
        for encoding in [Encoding::Gzip, Encoding::Deflate] {
            let packed = encoding.compress(sample().into()).unwrap();
            for sizes in [&[1, 4000][..], &[usize::MAX]] {
                let inflated = inflate(&split(&packed, sizes), 300_000).unwrap();
                assert_eq!(inflated.to_bytes(), sample());
            }
        }
    }

    #[test]
    fn names_each_fault() {
        let packed = Encoding::Gzip.compress(sample().into()).unwrap();
        let fault = |bytes: &[u8], limit| inflate(&bytes.to_vec().into(), limit).unwrap_err();
        assert_eq!(fault(&packed, 299_999), InflateError::TooLarge(299_999));
        assert_eq!(fault(&packed[..packed.len() - 1], usize::MAX), InflateError::Truncated);
        assert!(matches!(fault(b"plain text", usize::MAX), InflateError::Corrupt(_)));
        assert!(matches!(
            fault(&[&packed[..], b"x"].concat(), usize::MAX),
            InflateError::Corrupt(_)
        ));
    }
}
