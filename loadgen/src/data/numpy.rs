//! NumPy's `.npy` and `.npz` files.

use std::io::{Cursor, Read};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};
use tidegate_protos::tensor::{element_count, format_shape};

use super::{LARGEST_DATA, element::Element, samples::Row};
use crate::model::Spec;

pub const MAGIC: &[u8] = b"\x93NUMPY";
pub const ZIP_MAGIC: &[u8] = b"PK\x03\x04";

/// Each array's name and its `.npy` file.
pub fn members(archive: &[u8]) -> anyhow::Result<Vec<(String, Vec<u8>)>> {
    let mut archive = zip::ZipArchive::new(Cursor::new(archive)).context("it is a damaged .npz")?;
    let (mut members, mut room) = (Vec::new(), LARGEST_DATA);
    for index in 0..archive.len() {
        let (member, mut bytes) = (archive.by_index(index)?, Vec::new());
        let name = String::from_utf8_lossy(member.name_raw()).trim_end_matches(".npy").to_owned();
        room -= member.take(room).read_to_end(&mut bytes).with_context(|| name.clone())? as u64;
        ensure!(room > 0, "it holds more than 2 GiB");
        members.push((name, bytes));
    }
    Ok(members)
}

/// An array of the tensor's own shape is one row. With one more axis, the first counts rows.
pub fn rows(mut file: &[u8], spec: &Spec) -> anyhow::Result<Vec<Row>> {
    let header = read_header(&mut file)?;
    let shape: Vec<i64> = header.shape().iter().map(|&dim| dim as i64).collect();
    let (rows, dims) = match shape.split_first() {
        Some((&rows, dims)) if dims.len() == spec.dims.len() => (rows, dims),
        Some((&rows, [])) if spec.dims == [1] => (rows, &[1][..]),
        _ => (1, &shape[..]),
    };
    spec.check_dims(dims)
        .with_context(|| format!("the array's shape is {}", format_shape(&shape)))?;
    let DType::Plain(kind) = header.dtype() else {
        bail!("its type has fields; save a plain array")
    };
    let size = kind.num_bytes().filter(|&size| size > 0);
    let size =
        size.with_context(|| format!("its type `{kind}` holds objects; save numbers or strings"))?;
    let (count, held) = (element_count(&shape), (file.len() / size) as u64);
    ensure!(count > 0, "the array is empty");
    ensure!(held >= count, "the file ends at index {held} of {count}");

    let datatype = match (kind.type_char(), size) {
        (TypeChar::Bool, 1) => "BOOL".into(),
        (TypeChar::Int, 1 | 2 | 4 | 8) => format!("INT{}", 8 * size),
        (TypeChar::Uint, 1 | 2 | 4 | 8) => format!("UINT{}", 8 * size),
        (TypeChar::Float, 2 | 4 | 8) => format!("FP{}", 8 * size),
        (TypeChar::ByteStr | TypeChar::UnicodeStr, _) => "BYTES".into(),
        _ => bail!("its type `{kind}` is no number or string"),
    };
    let is_big_endian = kind.endianness() == Endianness::Big;
    let (mut out, mut ends, mut cell) = (Vec::new(), vec![0], Vec::new());
    for index in 0..count as usize {
        let place =
            if header.order() == Order::Fortran { transposed(index, &shape) } else { index };
        cell.clear();
        cell.extend(&file[place * size..][..size]);
        let element = match kind.type_char() {
            TypeChar::UnicodeStr => {
                let unit = if is_big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
                let chars =
                    cell.as_chunks().0.iter().filter_map(|&code| char::from_u32(unit(code)));
                cell = chars.collect::<String>().into();
                Some(unpadded(&cell))
            }
            TypeChar::ByteStr => Some(unpadded(&cell)),
            _ => {
                if is_big_endian {
                    cell.reverse();
                }
                Element::read(&datatype, &mut &cell[..])
            }
        };
        let written = element.context("it is cut short")?.write(&spec.datatype, &mut out);
        written.map_err(|error| anyhow::anyhow!("index {index}: {error}"))?;
        if (index as u64 + 1).is_multiple_of(count / rows as u64) {
            ends.push(out.len());
        }
    }
    let out = Bytes::from(out);
    Ok(ends
        .windows(2)
        .map(|pair| Row { dims: dims.into(), bytes: out.slice(pair[0]..pair[1]) })
        .collect())
}

fn read_header(file: &mut &[u8]) -> anyhow::Result<NpyHeader> {
    // The library multiplies the dimensions unchecked, and trusts the header's length.
    let text = match file.strip_prefix(MAGIC) {
        Some([1, _, a, b, rest @ ..]) => rest.get(..u16::from_le_bytes([*a, *b]).into()),
        Some([_, _, a, b, 0, 0, rest @ ..]) => rest.get(..u16::from_le_bytes([*a, *b]).into()),
        _ => None,
    };
    let text = String::from_utf8_lossy(text.context("it is a damaged .npy")?).into_owned();
    let numbers =
        text.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
    let is_sane = numbers.map(|number: f64| number.max(1.0)).product::<f64>() < 1e15
        && text.matches(['(', '[', '{']).count() < 8;
    ensure!(is_sane, "it is no plain array of a usable size");
    NpyHeader::from_reader(file).context("it is a damaged .npy")
}

fn unpadded(text: &[u8]) -> Element<'_> {
    Element::Text(&text[..text.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)])
}

/// Where a column-major array keeps the element with this row-major index.
fn transposed(mut index: usize, shape: &[i64]) -> usize {
    shape.iter().rfold(0, |place, &dim| {
        let along = index % dim as usize;
        index /= dim as usize;
        place * dim as usize + along
    })
}
