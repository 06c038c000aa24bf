//! Servers know a tenant's sequence by another id, which no other tenant can name or guess.

use aws_lc_rs::hmac;
use prost::Message;
use tidegate_protos::{
    Rope,
    grpc::{Reply, frame, take_message},
    inference::{
        InferParameter, ModelInferResponse, ModelStreamInferResponse,
        infer_parameter::ParameterChoice,
    },
    scan::SequenceId,
};

use super::Tenant;
use crate::base::config::ReplicasConfig;

const PARAMETER: &str = "sequence_id";

pub struct Aliases(hmac::Key);

#[derive(Clone, Debug)]
pub struct Alias {
    own: SequenceId,
    pub shown: SequenceId,
}

fn parameter(id: &SequenceId) -> InferParameter {
    let choice = match id {
        SequenceId::Number(number) => ParameterChoice::Int64Param(*number as i64),
        SequenceId::Text(text) => ParameterChoice::StringParam(text.clone()),
    };
    InferParameter { parameter_choice: Some(choice) }
}

const LONGEST_ID: usize = 128;

fn json(id: &SequenceId) -> String {
    match id {
        SequenceId::Number(number) => number.to_string(),
        SequenceId::Text(text) => serde_json::Value::from(text.as_str()).to_string(),
    }
}

impl Aliases {
    /// Sequences do not outlive a lone gateway, so neither need its key. Replicas must agree on
    /// aliases even while Valkey is away, so theirs comes from its password.
    pub fn new(replicas: Option<&ReplicasConfig>) -> Aliases {
        let seed = replicas.map_or_else(
            || rand::random::<[u8; 32]>().into(),
            |config| {
                format!("sequence aliases {:?}", (&config.prefix, &config.password)).into_bytes()
            },
        );
        Aliases(hmac::Key::new(hmac::HMAC_SHA256, &seed))
    }

    pub fn of(&self, tenant: &Tenant, id: Option<&SequenceId>) -> Option<Box<Alias>> {
        let own = id.filter(|_| tenant.has_others())?.clone();
        let tag =
            hmac::sign(&self.0, format!("{}:{}{own}", tenant.name.len(), tenant.name).as_bytes());
        let bits = u128::from_le_bytes(*tag.as_ref().first_chunk()?);
        let shown = match &own {
            // Positive as an int64, and too long to stand in a text by chance.
            SequenceId::Number(_) => SequenceId::Number(bits as u64 >> 2 | 1 << 62),
            // Triton must refuse the stand-in as it would the id.
            SequenceId::Text(text) if text.len() > LONGEST_ID => {
                SequenceId::Text(format!("{bits:0width$x}", width = text.len().min(4096)))
            }
            SequenceId::Text(_) => SequenceId::Text(format!("{bits:032x}")),
        };
        Some(Box::new(Alias { own, shown }))
    }
}

impl Alias {
    pub fn as_parameter(&self) -> (String, InferParameter) {
        (PARAMETER.into(), parameter(&self.shown))
    }

    pub fn as_json(&self) -> String {
        json(&self.shown)
    }

    fn restore_text(&self, text: &mut String) -> bool {
        let shown = self.shown.to_string();
        let is_there = text.contains(&shown);
        *text = text.replace(&shown, &self.own.to_string());
        is_there
    }

    fn restore_response(&self, response: &mut ModelInferResponse) -> bool {
        response.parameters.get_mut(PARAMETER).map(|id| *id = parameter(&self.own)).is_some()
    }

    /// A message of a stream. It stays as it came unless it names the sequence.
    pub fn restore_streamed(&self, message: Rope) -> Rope {
        let Ok(mut reply) = ModelStreamInferResponse::decode(message.clone()) else {
            return message;
        };
        let in_response =
            reply.infer_response.as_mut().is_some_and(|response| self.restore_response(response));
        match self.restore_text(&mut reply.error_message) || in_response {
            true => reply.encode_to_vec().into(),
            false => message,
        }
    }

    pub fn restore_reply(&self, reply: &mut Reply, is_stream: bool) {
        if self.restore_text(&mut reply.status.message) {
            reply.trailers = reply.status.to_trailers();
        }
        let mut framed = std::mem::take(&mut reply.framed);
        while let Some((prefix, mut message)) = take_message(&mut framed) {
            if is_stream {
                message = self.restore_streamed(message);
            } else if let Ok(mut response) = ModelInferResponse::decode(message.clone())
                && self.restore_response(&mut response)
            {
                message = response.encode_to_vec().into();
            }
            reply.framed.append(frame(message, prefix.compressed));
        }
    }

    /// In a success only the parameter is restored, since tensors may stand beside it.
    pub fn restore_json(&self, text: Rope, is_error: bool) -> Rope {
        let (shown, own) = match is_error {
            true => {
                let quoted = json(&SequenceId::Text(self.own.to_string()));
                (self.shown.to_string(), quoted[1..quoted.len() - 1].to_owned())
            }
            false => {
                [&self.shown, &self.own].map(|id| format!("\"{PARAMETER}\":{}", json(id))).into()
            }
        };
        match str::from_utf8(&text.to_bytes()) {
            Ok(json) if json.contains(&shown) => json.replace(&shown, &own).into_bytes().into(),
            _ => text,
        }
    }
}
