//! What one server says about one version of a model, and what follows for scheduling.

use std::time::Duration;

use bytes::Bytes;
use tidegate_protos::inference::{
    ModelConfig, ModelMetadataResponse, ModelSequenceBatching, model_config::SchedulingChoice,
    model_ensembling::Step as Part, model_instance_group::Kind,
    model_metadata_response::TensorMetadata, model_queue_policy::TimeoutAction,
    model_sequence_batching::StrategyChoice,
};
use tidegate_scheduler::{Execution, LaneSpec, SequenceSpec};

/// Ensembles may contain ensembles. A server that reports a cycle must not hang us.
pub const MAX_NESTING: u32 = 4;

#[derive(Debug, Default)]
pub struct Description {
    pub metadata: ModelMetadataResponse,
    /// `None` on a server without Triton's extensions.
    pub config: Option<ModelConfig>,
    /// The server's own `ModelConfigResponse`, with any fields that are newer than ours.
    pub encoded_config: Bytes,
}

// The encoding of maps varies from call to call.
impl PartialEq for Description {
    fn eq(&self, other: &Self) -> bool {
        self.metadata == other.metadata && self.config == other.config
    }
}

/// Inputs and outputs, each by name.
#[derive(Clone, Debug, PartialEq)]
pub struct Signature([Vec<TensorMetadata>; 2]);

impl std::fmt::Display for Signature {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [inputs, outputs] = self.0.each_ref().map(|tensors| {
            let each = tensors
                .iter()
                .map(|tensor| format!("{} {} {:?}", tensor.name, tensor.datatype, tensor.shape));
            each.collect::<Vec<_>>().join(", ")
        });
        write!(f, "({inputs}) -> ({outputs})")
    }
}

impl Description {
    pub fn signature(&self) -> Signature {
        Signature([&self.metadata.inputs, &self.metadata.outputs].map(|tensors| {
            let mut tensors = tensors.clone();
            tensors.sort_by(|a, b| a.name.cmp(&b.name));
            tensors
        }))
    }

    fn scheduling(&self) -> Option<&SchedulingChoice> {
        self.config.as_ref()?.scheduling_choice.as_ref()
    }

    /// Empty unless it is an ensemble.
    pub fn parts(&self) -> &[Part] {
        match self.scheduling() {
            Some(SchedulingChoice::EnsembleScheduling(ensemble)) => &ensemble.step,
            _ => &[],
        }
    }

    pub fn is_decoupled(&self) -> bool {
        self.config
            .as_ref()
            .and_then(|config| config.model_transaction_policy)
            .is_some_and(|policy| policy.decoupled)
    }

    /// Whether a request's rows say too little about its cost.
    pub fn has_variable_shapes(&self) -> bool {
        let batched = self.config.as_ref().is_some_and(|config| config.max_batch_size > 0);
        self.metadata.inputs.is_empty()
            || self
                .metadata
                .inputs
                .iter()
                .any(|input| input.shape.iter().skip(batched.into()).any(|&dim| dim < 0))
    }

    pub fn default_priority(&self) -> Option<u64> {
        match self.scheduling()? {
            SchedulingChoice::DynamicBatching(batching) => {
                Some(batching.default_priority_level).filter(|&level| level > 0)
            }
            _ => None,
        }
    }

    /// Whether Triton would reject a request that waits longer than its `timeout` parameter says.
    /// Clients rely on its being ignored otherwise: hermes sends 60, and means seconds.
    pub fn honours_timeout(&self, micros: u64, priority: u64) -> bool {
        let Some(SchedulingChoice::DynamicBatching(batching)) = self.scheduling() else {
            return false;
        };
        let level = if (1..=batching.priority_levels).contains(&priority) {
            priority
        } else {
            batching.default_priority_level
        };
        let own =
            batching.priority_queue_policy.get(&level).filter(|_| batching.priority_levels > 0);
        own.copied().or(batching.default_queue_policy).is_some_and(|policy| {
            policy.allow_timeout_override
                && micros < policy.default_timeout_microseconds
                && policy.timeout_action() == TimeoutAction::Reject
        })
    }

    /// For each group of its instances, whether they run on CPUs.
    pub fn instances_on_cpu(&self) -> impl Iterator<Item = bool> {
        self.config
            .iter()
            .flat_map(|config| &config.instance_group)
            .map(|group| group.kind() == Kind::Cpu)
    }

    pub fn gpu_ids(&self) -> impl Iterator<Item = i32> {
        self.config
            .iter()
            .flat_map(|config| &config.instance_group)
            .flat_map(|group| group.gpus.iter().copied())
    }

    /// `find` gives the description of an ensemble's part on the same server.
    pub fn lane_spec<'a>(&self, find: &impl Fn(&Part) -> Option<&'a Description>) -> LaneSpec {
        self.nested_spec(find, MAX_NESTING)
    }

    fn nested_spec<'a>(
        &self,
        find: &impl Fn(&Part) -> Option<&'a Description>,
        depth: u32,
    ) -> LaneSpec {
        let mut spec = LaneSpec::new(0, Execution::Opaque);
        let Some(config) = &self.config else { return spec };
        let active = config.instance_group.iter().filter(|group| !group.passive);
        let copies = active.map(|group| {
            (group.count.max(1) as u32).saturating_mul(group.gpus.len().max(1) as u32)
        });
        spec.max_batch = config.max_batch_size.max(0) as u32;
        spec.instances = copies.fold(0, u32::saturating_add).max(1);
        let rows = spec.max_batch.max(1);
        let batched = |micros| Execution::Batched { rows, delay: Duration::from_micros(micros) };
        match self.scheduling() {
            None => spec.execution = Execution::Serial,
            Some(SchedulingChoice::DynamicBatching(batching)) => {
                spec.execution = batched(batching.max_queue_delay_microseconds);
                spec.queue_limit = batching
                    .default_queue_policy
                    .map(|policy| policy.max_queue_size)
                    .filter(|&size| size > 0);
            }
            Some(SchedulingChoice::SequenceBatching(batching)) => {
                spec.execution = batched(0);
                spec.sequences = Some(sequence_spec(batching, &spec));
            }
            Some(SchedulingChoice::EnsembleScheduling(ensemble)) if depth > 0 => {
                let parts = ensemble
                    .step
                    .iter()
                    .filter_map(find)
                    .map(|part| part.nested_spec(find, depth - 1));
                let running = parts.clone().map(|part| match part.execution {
                    Execution::Opaque => part.most_rows,
                    _ => part.instances.checked_mul(part.max_batch.max(1)),
                });
                spec.most_rows = running.reduce(|a, b| a?.checked_add(b?)).flatten();
                spec.sequences =
                    parts.filter_map(|part| part.sequences).reduce(|a, b| SequenceSpec {
                        slots: a.slots.min(b.slots),
                        idle_limit: a.idle_limit.min(b.idle_limit),
                    });
            }
            Some(SchedulingChoice::EnsembleScheduling(_)) => {}
        }
        if self.is_decoupled() {
            spec.execution = Execution::Streaming;
        }
        spec
    }
}

fn sequence_spec(batching: &ModelSequenceBatching, spec: &LaneSpec) -> SequenceSpec {
    let per_instance = match &batching.strategy_choice {
        Some(StrategyChoice::Oldest(oldest)) if oldest.max_candidate_sequences > 0 => {
            oldest.max_candidate_sequences as u32
        }
        _ => spec.max_batch.max(1),
    };
    let idle_limit = match batching.max_sequence_idle_microseconds {
        0 => Duration::from_secs(1),
        micros => Duration::from_micros(micros),
    };
    SequenceSpec { slots: per_instance.saturating_mul(spec.instances), idle_limit }
}
