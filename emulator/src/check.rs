//! Checks a request against its model, with Triton's errors.

use bytes::Bytes;
use tidegate_protos::{
    Status,
    inference::ModelInferRequest,
    tensor::{element_count, element_size, format_shape},
};

use crate::model::Spec;

const BATCH_NOTE: &str = "NOTE: Setting a non-zero max_batch_size in the model config requires a batch dimension to be \
    prepended to each input shape. If you want to specify the full shape including the batch dim in your input dims \
    config, try setting max_batch_size to zero. See the model configuration docs for more info on max_batch_size.";

pub struct Checked {
    pub rows: u64,
    /// The inputs' data, in the model's order.
    pub data: Vec<Bytes>,
    /// Their shapes without the batch dimension. Only equal ones can share a batch.
    pub dims: Vec<i64>,
}

pub fn check(spec: &Spec, request: &ModelInferRequest) -> Result<Checked, Status> {
    let model = &spec.name;
    let id = if request.id.is_empty() { "<id_unknown>" } else { &request.id };
    let refuse = |problem: String| Err(Status::invalid(format!("[request id: {id}] {problem}")));
    let find = |name: &str| request.inputs.iter().position(|input| input.name == name);

    if let Some(output) = request
        .outputs
        .iter()
        .find(|output| spec.outputs.iter().all(|(name, _)| *name != output.name))
    {
        return Err(Status::invalid(format!(
            "unexpected inference output '{}' for model '{model}'",
            output.name
        )));
    }
    if let Some((_, twin)) = request
        .inputs
        .iter()
        .enumerate()
        .take(spec.inputs.len() + 1)
        .find(|(at, input)| find(&input.name) != Some(*at))
    {
        return refuse(format!("input '{}' already exists in request", twin.name));
    }
    if request.inputs.len() != spec.inputs.len() {
        let list = |names: Vec<&String>| {
            names.iter().map(|name| format!("'{name}'")).collect::<Vec<_>>().join(",")
        };
        let given = list(request.inputs.iter().map(|input| &input.name).collect());
        let missing = list(
            spec.inputs.iter().map(|(name, _)| name).filter(|name| find(name).is_none()).collect(),
        );
        return refuse(format!(
            "expected {} inputs but got {} inputs for model '{model}'. Got input(s) [{given}], but missing required input(s) \
             [{missing}]. Please provide all required input(s).",
            spec.inputs.len(),
            request.inputs.len(),
        ));
    }

    let mut rows = None;
    for input in &request.inputs {
        let name = &input.name;
        match input.shape.first() {
            _ if spec.inputs.iter().all(|(known, _)| known != name) => {
                return Err(Status::invalid(format!(
                    "unexpected inference input '{name}' for model '{model}'"
                )));
            }
            None => {
                return refuse(format!(
                    "input '{name}' has no shape but model requires batch dimension for '{model}'"
                ));
            }
            Some(first) if rows.get_or_insert(first) != &first => {
                return refuse(format!(
                    "input '{name}' batch size does not match other inputs for '{model}'"
                ));
            }
            Some(&first) if !(0..=spec.max_batch.into()).contains(&first) => {
                return refuse(format!(
                    "inference request batch-size must be <= {} for '{model}'",
                    spec.max_batch
                ));
            }
            Some(_) => {}
        }
    }

    let mut checked =
        Checked { rows: rows.map_or(0, |&rows| rows as u64), data: Vec::new(), dims: Vec::new() };
    for (position, (name, dims)) in
        spec.inputs.iter().filter_map(|input| Some((find(&input.0)?, input)))
    {
        let input = &request.inputs[position];
        let (given, shape) = (&input.shape[1..], format_shape(&input.shape));
        if input.datatype != "FP32" {
            let is_known = element_size(&input.datatype).is_some() || input.datatype == "BYTES";
            let datatype = if is_known { &input.datatype } else { "<invalid>" };
            return refuse(format!(
                "inference input '{name}' data-type is '{datatype}', but model '{model}' expects 'FP32'"
            ));
        }
        if given.iter().any(|&dim| dim < 0) {
            return refuse(format!(
                "All input dimensions should be specified for input '{name}' for model '{model}', got {shape}"
            ));
        }
        if given.len() != dims.len()
            || given.iter().zip(dims).any(|(given, &dim)| dim >= 0 && *given != dim)
        {
            let expected = format_shape(&[&[-1], &dims[..]].concat());
            return refuse(format!(
                "unexpected shape for input '{name}' for model '{model}'. Expected {expected}, got {shape}. {BATCH_NOTE}"
            ));
        }
        let data = match (request.raw_input_contents.get(position), &input.contents) {
            (Some(raw), _) => raw.clone(),
            (None, Some(typed)) => {
                typed.fp32_contents.iter().flat_map(|value| value.to_le_bytes()).collect()
            }
            (None, None) => {
                return Err(Status::invalid(format!(
                    "unable to find data for input tensor '{name}' for model '{model}' in request."
                )));
            }
        };
        let expected = element_count(given).saturating_mul(4 * checked.rows.max(1));
        if data.len() as u64 != expected {
            return refuse(format!(
                "input byte size mismatch for input '{name}' for model '{model}'. Expected {expected}, got {}",
                data.len()
            ));
        }
        checked.data.push(data);
        checked.dims.extend(given);
    }
    Ok(checked)
}
