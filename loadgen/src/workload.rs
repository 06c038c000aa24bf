//! Makes requests from a model's metadata. Each tensor is a different slice of one random
//! buffer, so the data varies and nothing is copied.

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tidegate_protos::{
    inference::model_metadata_response::TensorMetadata,
    tensor::{element_count, element_size, format_shape},
};

use crate::{client::Model, options::RunOptions};

/// How many different slices there are of each input.
const VARIANTS: usize = 4096;
const LARGEST_REQUEST: u64 = i32::MAX as u64;

pub struct Workload {
    inputs: Vec<Input>,
    is_batched: bool,
    batch: std::ops::RangeInclusive<u32>,
    random: Mutex<SmallRng>,
}

struct Input {
    name: String,
    datatype: String,
    dims: Vec<i64>,
    element_size: usize,
    pool: Bytes,
}

pub struct Request<'a> {
    pub rows: u32,
    pub tensors: Vec<Tensor<'a>>,
}

pub struct Tensor<'a> {
    pub name: &'a str,
    pub datatype: &'a str,
    pub shape: Vec<i64>,
    pub data: Bytes,
}

impl Workload {
    pub fn new(options: &RunOptions, model: &Model) -> anyhow::Result<Workload> {
        let (name, inputs, most) = (&options.model, &model.metadata.inputs, options.batch.end);
        ensure!(
            !inputs.is_empty(),
            "the server lists no inputs for model '{name}', so none can be made"
        );
        // Without a configuration, a variable first dimension on every input is taken for the batch.
        let is_batched = model
            .max_batch
            .map_or(inputs.iter().all(|input| input.shape.first() == Some(&-1)), |limit| limit > 0);
        let limit = model.max_batch.unwrap_or(if is_batched { u32::MAX } else { 0 }).max(1);
        ensure!(most <= limit, "-b {most} is above the largest batch of model '{name}', {limit}");
        if let Some(shape) =
            options.shapes.iter().find(|shape| inputs.iter().all(|input| input.name != shape.input))
        {
            let names: Vec<_> = inputs.iter().map(|input| &input.name).collect();
            bail!(
                "--shape names '{}', but the inputs of model '{name}' are {names:?}",
                shape.input
            );
        }
        let mut random = SmallRng::seed_from_u64(options.seed);
        let inputs = inputs.iter().map(|input| Input::new(input, is_batched, options, &mut random));
        Ok(Workload {
            inputs: inputs.collect::<Result<_, _>>()?,
            is_batched,
            batch: options.batch.start..=most,
            random: random.into(),
        })
    }

    pub fn row_bytes(&self) -> usize {
        self.inputs.iter().map(Input::row_bytes).sum()
    }

    pub fn next(&self) -> Request<'_> {
        let mut random = self.random.lock();
        let rows = random.random_range(self.batch.clone());
        let tensors = self.inputs.iter().map(|input| {
            let start = random.random_range(0..VARIANTS) * input.element_size;
            let shape = self
                .is_batched
                .then_some(rows.into())
                .into_iter()
                .chain(input.dims.iter().copied())
                .collect();
            Tensor {
                name: &input.name,
                datatype: &input.datatype,
                shape,
                data: input.pool.slice(start..start + rows as usize * input.row_bytes()),
            }
        });
        Request { rows, tensors: tensors.collect() }
    }
}

impl Input {
    fn new(
        tensor: &TensorMetadata,
        is_batched: bool,
        options: &RunOptions,
        random: &mut SmallRng,
    ) -> anyhow::Result<Input> {
        let (name, datatype) = (&tensor.name, tensor.datatype.as_str());
        let declared = tensor.shape.get(is_batched.into()..).unwrap_or_default();
        let dims = options
            .shapes
            .iter()
            .rfind(|shape| shape.input == *name)
            .map_or(declared, |shape| &shape.dims);
        let shown = format_shape(declared);
        ensure!(
            dims.iter().all(|&dim| dim >= 0),
            "input '{name}' has the variable shape {shown}; give it, as in --shape {name}:{}",
            shown.trim_matches(['[', ']']).replace("-1", "16")
        );
        let fits = dims.len() == declared.len()
            && dims.iter().zip(declared).all(|(dim, &declared)| declared < 0 || *dim == declared);
        ensure!(
            fits,
            "--shape gives {} for input '{name}', whose shape without the batch is {shown}",
            format_shape(dims)
        );

        let text_len =
            options.string_data.as_ref().map_or(options.string_length as usize, String::len);
        let element_size =
            if datatype == "BYTES" { Some(4 + text_len) } else { element_size(datatype) };
        let element_size = element_size
            .with_context(|| format!("input '{name}' has the unknown type '{datatype}'"))?;
        let elements = element_count(dims)
            .saturating_mul(options.batch.end.into())
            .saturating_add(VARIANTS as u64);
        ensure!(
            elements.saturating_mul(element_size as u64) <= LARGEST_REQUEST,
            "input '{name}' would be larger than 2 GiB"
        );

        let mut pool = Vec::with_capacity(elements as usize * element_size);
        for _ in 0..elements {
            match datatype {
                "FP16" => pool.extend(half::f16::from_f32(random.random()).to_le_bytes()),
                "BF16" => pool.extend(half::bf16::from_f32(random.random()).to_le_bytes()),
                "FP32" => pool.extend(random.random::<f32>().to_le_bytes()),
                "FP64" => pool.extend(random.random::<f64>().to_le_bytes()),
                "BYTES" => {
                    pool.extend((text_len as u32).to_le_bytes());
                    match &options.string_data {
                        Some(text) => pool.extend(text.bytes()),
                        None => {
                            pool.extend((0..text_len).map(|_| random.random_range(b'a'..=b'z')))
                        }
                    }
                }
                // 0 and 1 are valid as flags, masks and ids alike.
                _ => pool.extend(&u64::from(random.random::<bool>()).to_le_bytes()[..element_size]),
            }
        }
        Ok(Input {
            name: name.clone(),
            datatype: datatype.into(),
            dims: dims.into(),
            element_size,
            pool: pool.into(),
        })
    }

    fn row_bytes(&self) -> usize {
        element_count(&self.dims) as usize * self.element_size
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn workload(datatype: &str, flags: &str) -> anyhow::Result<Workload> {
        let options = RunOptions::parse_from(format!("run -m m {flags}").split_whitespace());
        let mut model =
            Model { server: Default::default(), metadata: Default::default(), max_batch: Some(8) };
        model.metadata.inputs = vec![TensorMetadata {
            name: "x".into(),
            datatype: datatype.into(),
            shape: vec![-1, 2, -1],
        }];
        Workload::new(&options, &model)
    }

    #[test]
    fn floats_are_finite_and_vary_between_requests() {
        let workload = workload("FP32", "-b 3 --shape x:2,5").unwrap();
        let [first, second] =
            [workload.next(), workload.next()].map(|mut request| request.tensors.remove(0));
        assert_eq!((&first.shape[..], first.data.len()), (&[3, 2, 5][..], 120));
        assert!(
            first
                .data
                .as_chunks()
                .0
                .iter()
                .all(|bytes| (0.0..1.0).contains(&f32::from_le_bytes(*bytes)))
        );
        assert_ne!(first.data, second.data);
    }

    #[test]
    fn text_elements_have_their_length_prefix() {
        let workload = workload("BYTES", "--shape x:2,1 --string-data hi").unwrap();
        assert_eq!(workload.next().tensors[0].data, b"\x02\0\0\0hi\x02\0\0\0hi"[..]);
    }

    #[test]
    fn mistakes_are_named() {
        for (flags, expected) in [
            ("", "give it, as in --shape x:2,16"),
            (
                "--shape x:3,5",
                "--shape gives [3,5] for input 'x', whose shape without the batch is [2,-1]",
            ),
            ("--shape y:1", "the inputs of model 'm' are [\"x\"]"),
            ("-b 9 --shape x:2,5", "-b 9 is above the largest batch of model 'm', 8"),
        ] {
            let message = workload("FP32", flags).err().unwrap().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
