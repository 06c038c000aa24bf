//! Control messages in the JSON that Triton's HTTP API uses for them.

use prost::Name;
use prost_reflect::{DeserializeOptions, DynamicMessage, SerializeOptions};
use serde_json::{Value, json};

use crate::{
    DESCRIPTORS,
    inference::{ModelStatisticsResponse, RepositoryIndexResponse},
};

fn descriptor<M: Name>() -> prost_reflect::MessageDescriptor {
    DESCRIPTORS
        .get_message_by_name(&M::full_name())
        .expect("types are generated from these descriptors")
}

/// Protobuf's JSON mapping with Triton's choices: original names, defaults shown, plain numbers.
pub fn encode<M: Name>(message: &M) -> Value {
    let options = SerializeOptions::new()
        .use_proto_field_name(true)
        .skip_default_fields(false)
        .stringify_64_bit_integers(false);
    DynamicMessage::decode(descriptor::<M>(), message.encode_to_vec().as_slice())
        .ok()
        .and_then(|message| {
            message.serialize_with_options(serde_json::value::Serializer, &options).ok()
        })
        .unwrap_or_default()
}

/// Ignores fields that a newer server, or another make, has added.
pub fn decode<M: Name + Default>(json: &[u8]) -> Result<M, serde_json::Error> {
    let options = DeserializeOptions::new().deny_unknown_fields(false);
    let mut reader = serde_json::Deserializer::from_slice(json);
    DynamicMessage::deserialize_with_options(descriptor::<M>(), &mut reader, &options)?
        .transcode_to()
        .map_err(serde::de::Error::custom)
}

/// The index is a bare array, and leaves out empty fields.
pub fn encode_index(index: &RepositoryIndexResponse) -> Value {
    let entries = index.models.iter().map(|model| {
        let mut entry = encode(model);
        if let Some(fields) = entry.as_object_mut() {
            fields.retain(|_, value| value != "");
        }
        entry
    });
    entries.collect()
}

pub fn encode_statistics(statistics: &ModelStatisticsResponse) -> Value {
    json!({ "model_stats": statistics.model_stats.iter().map(encode).collect::<Value>() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inference::{DataType, ModelConfig, ModelInput};

    #[test]
    fn a_config_has_numbers_for_dims_and_names_for_enums() {
        let input = ModelInput {
            data_type: DataType::TypeFp32.into(),
            dims: vec![-1, 4],
            ..Default::default()
        };
        let config = ModelConfig { input: vec![input], ..Default::default() };
        let json = encode(&config);
        assert_eq!(json["input"][0]["dims"], json!([-1, 4]));
        assert_eq!(json["input"][0]["data_type"], "TYPE_FP32");
        assert_eq!(json["max_batch_size"], 0);
        assert_eq!(decode::<ModelConfig>(json.to_string().as_bytes()).unwrap(), config);
    }
}
