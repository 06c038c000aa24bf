//! Made-up tensors. Each is a different slice of one buffer, so they vary and nothing is copied.

use anyhow::{Context, ensure};
use bytes::Bytes;
use rand::{RngExt, rngs::SmallRng};
use tidegate_protos::tensor::element_size;

use crate::{model::Spec, plan::Data};

/// How many different slices there are of each size.
const SLICES: u64 = 65_536;
/// Fewer of long strings, so that they take no more than this.
const SLICES_BYTES: u64 = 4 << 20;

pub struct Pool {
    bytes: Bytes,
    element_size: usize,
    slices: usize,
}

impl Pool {
    /// `room` is the memory left for pools, and `elements` the most that one tensor has.
    pub fn new(
        spec: &Spec,
        elements: u64,
        data: &Data,
        room: &mut u64,
        random: &mut SmallRng,
    ) -> anyhow::Result<Pool> {
        let datatype = spec.datatype.as_str();
        let text_len = data.string_data.as_ref().map_or(data.string_length as usize, String::len);
        let size = if datatype == "BYTES" { Some(4 + text_len) } else { element_size(datatype) };
        let size = size.with_context(|| format!("{spec} has the unknown type '{datatype}'"))?;
        let slices = (SLICES_BYTES / size as u64).clamp(16, SLICES);
        let total = elements.saturating_add(slices).saturating_mul(size as u64);
        ensure!(total <= *room, "with {spec}, a request would be larger than 2 GiB");
        *room -= total;

        let mut bytes = Vec::with_capacity(total as usize);
        while bytes.len() < total as usize {
            match datatype {
                "BYTES" => {
                    bytes.extend((text_len as u32).to_le_bytes());
                    match &data.string_data {
                        Some(text) => bytes.extend(text.bytes()),
                        None if data.zeros => bytes.extend(std::iter::repeat_n(b'0', text_len)),
                        None => {
                            bytes.extend((0..text_len).map(|_| random.random_range(b'a'..=b'z')))
                        }
                    }
                }
                _ if data.zeros => bytes.resize(total as usize, 0),
                "FP16" => bytes.extend(half::f16::from_f32(random.random()).to_le_bytes()),
                "BF16" => bytes.extend(half::bf16::from_f32(random.random()).to_le_bytes()),
                "FP32" => bytes.extend(random.random::<f32>().to_le_bytes()),
                "FP64" => bytes.extend(random.random::<f64>().to_le_bytes()),
                // 0 and 1 are valid as flags, masks and ids alike.
                _ => bytes.extend(&u64::from(random.random::<bool>()).to_le_bytes()[..size]),
            }
        }
        Ok(Pool { bytes: bytes.into(), element_size: size, slices: slices as usize })
    }

    pub fn take(&self, elements: u64, random: &mut SmallRng) -> Bytes {
        let start = random.random_range(0..self.slices) * self.element_size;
        self.bytes.slice(start..start + elements as usize * self.element_size)
    }
}
