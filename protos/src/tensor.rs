//! Facts about tensors that every program needs.

/// Bytes per element. `None` for BYTES, whose elements vary, and for unknown types.
pub fn element_size(datatype: &str) -> Option<usize> {
    match datatype {
        "BOOL" | "INT8" | "UINT8" => Some(1),
        "INT16" | "UINT16" | "FP16" | "BF16" => Some(2),
        "INT32" | "UINT32" | "FP32" => Some(4),
        "INT64" | "UINT64" | "FP64" => Some(8),
        _ => None,
    }
}

/// Saturates, and counts a negative dimension as zero: shapes come from the network.
pub fn element_count(shape: &[i64]) -> u64 {
    shape.iter().fold(1, |count: u64, &dim| count.saturating_mul(dim.max(0) as u64))
}

/// A shape as Triton prints it: `[1,2,3]`.
pub fn format_shape(shape: &[i64]) -> String {
    format!("{shape:?}").replace(' ', "")
}
