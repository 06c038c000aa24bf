//! The emulated models: their descriptions, timings, outputs and statistics.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::Deserialize;
use tidegate_protos::inference::{
    model_config::SchedulingChoice, model_metadata_response::TensorMetadata, *,
};
use xxhash_rust::xxh3::xxh3_64_with_seed;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Profile {
    T4,
    V100,
    Cpu,
    /// Answers at once, for saturation benchmarks
    Instant,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spec {
    pub name: String,
    pub versions: Option<u32>,
    pub max_batch: u32,
    #[serde(default)]
    preferred: Vec<i32>,
    pub inputs: Vec<(String, Vec<i64>)>,
    pub outputs: Vec<(String, Vec<i64>)>,
    row_elements: Option<f64>,
    t4: Timing,
    cpu: Timing,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Timing {
    fixed_ms: f64,
    row_ms: f64,
    #[serde(default)]
    fitted: bool,
}

pub fn specs() -> Vec<Spec> {
    #[derive(Deserialize)]
    struct File {
        models: Vec<Spec>,
    }
    toml::from_str::<File>(include_str!("../models.toml"))
        .expect("the built-in models are valid")
        .models
}

/// One version of a model.
pub struct Model {
    pub spec: Spec,
    pub version: String,
    profile: Profile,
    timing: Timing,
    statistics: Mutex<ModelStatistics>,
}

/// The first `len` elements of every output for these inputs, given in the model's order.
pub fn expected_output(model: &str, version: &str, inputs: &[Bytes], len: usize) -> Vec<u8> {
    let parts = [model.as_bytes(), version.as_bytes()]
        .into_iter()
        .chain(inputs.iter().map(|input| &input[..]));
    let mut state = parts.fold(0, |seed, part| xxh3_64_with_seed(part, seed));
    let mut next = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 24) as f32
    };
    (0..len).flat_map(|_| next().to_le_bytes()).collect()
}

impl Model {
    pub fn new(spec: Spec, version: u32, profile: Profile) -> Model {
        let timing = match profile {
            Profile::T4 => spec.t4,
            Profile::V100 => Timing {
                fixed_ms: spec.t4.fixed_ms / 2.0,
                row_ms: spec.t4.row_ms / 2.0,
                fitted: false,
            },
            Profile::Cpu => spec.cpu,
            Profile::Instant => Timing::default(),
        };
        Model { spec, version: version.to_string(), profile, timing, statistics: Mutex::default() }
    }

    pub fn provenance(&self) -> String {
        let Timing { fixed_ms, row_ms, fitted } = self.timing;
        let source =
            if fitted { "fitted to CMS measurements (arXiv:2402.15366)" } else { "assumed" };
        format!("emulated {:?}, {fixed_ms} ms + {row_ms} ms a row, {source}", self.profile)
    }

    pub fn batch_time(&self, rows: u64, elements: u64) -> Duration {
        let rows = self.spec.row_elements.map_or(rows as f64, |usual| elements as f64 / usual);
        Duration::from_secs_f64((self.timing.fixed_ms + self.timing.row_ms * rows) / 1e3)
    }

    pub fn metadata(&self, versions: Vec<String>) -> ModelMetadataResponse {
        let describe = |tensors: &[(String, Vec<i64>)]| {
            let tensor = |(name, dims): &(String, Vec<i64>)| TensorMetadata {
                name: name.clone(),
                datatype: "FP32".into(),
                shape: [&[-1], &dims[..]].concat(),
            };
            tensors.iter().map(tensor).collect()
        };
        let (name, inputs, outputs) =
            (self.spec.name.clone(), describe(&self.spec.inputs), describe(&self.spec.outputs));
        ModelMetadataResponse { name, versions, platform: "emulated".into(), inputs, outputs }
    }

    pub fn config(&self, gpus: u8) -> ModelConfig {
        let (spec, data_type) = (self.spec.clone(), DataType::TypeFp32.into());
        let group = match self.profile {
            Profile::Cpu => ModelInstanceGroup {
                kind: model_instance_group::Kind::Cpu.into(),
                count: gpus.into(),
                ..Default::default()
            },
            _ => ModelInstanceGroup {
                kind: model_instance_group::Kind::Gpu.into(),
                count: 1,
                gpus: (0..gpus.into()).collect(),
                ..Default::default()
            },
        };
        let batching =
            ModelDynamicBatching { preferred_batch_size: spec.preferred, ..Default::default() };
        ModelConfig {
            name: spec.name,
            platform: "emulated".into(),
            max_batch_size: spec.max_batch as i32,
            input: spec
                .inputs
                .into_iter()
                .map(|(name, dims)| ModelInput { name, dims, data_type, ..Default::default() })
                .collect(),
            output: spec
                .outputs
                .into_iter()
                .map(|(name, dims)| ModelOutput { name, dims, data_type, ..Default::default() })
                .collect(),
            instance_group: vec![group],
            scheduling_choice: Some(SchedulingChoice::DynamicBatching(batching)),
            parameters: [("timing".into(), ModelParameter { string_value: self.provenance() })]
                .into(),
            ..Default::default()
        }
    }

    /// Counts one execution of `rows`, for requests that had queued for `waits`.
    pub fn record(&self, rows: u64, took: Duration, waits: impl Iterator<Item = Duration>) {
        let add = |total: &mut Option<StatisticDuration>, time: Duration| {
            let total = total.get_or_insert_default();
            (total.count, total.ns) = (total.count + 1, total.ns + time.as_nanos() as u64);
        };
        let totals = &mut *self.statistics.lock();
        totals.last_inference =
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        totals.inference_count += rows;
        totals.execution_count += 1;
        let requests = totals.inference_stats.get_or_insert_default();
        for wait in waits {
            add(&mut requests.success, wait + took);
            add(&mut requests.queue, wait);
            add(&mut requests.compute_input, Duration::ZERO);
            add(&mut requests.compute_infer, took);
            add(&mut requests.compute_output, Duration::ZERO);
        }
        let position = totals
            .batch_stats
            .binary_search_by_key(&rows, |batch| batch.batch_size)
            .unwrap_or_else(|position| {
                totals.batch_stats.insert(
                    position,
                    InferBatchStatistics { batch_size: rows, ..Default::default() },
                );
                position
            });
        let batch = &mut totals.batch_stats[position];
        add(&mut batch.compute_input, Duration::ZERO);
        add(&mut batch.compute_infer, took);
        add(&mut batch.compute_output, Duration::ZERO);
    }

    pub fn statistics(&self) -> ModelStatistics {
        let mut statistics = self.statistics.lock().clone();
        // Triton lists every duration, also those that are still zero.
        let InferStatistics {
            success,
            fail,
            queue,
            compute_input,
            compute_infer,
            compute_output,
            cache_hit,
            cache_miss,
        } = statistics.inference_stats.get_or_insert_default();
        for duration in [
            success,
            fail,
            queue,
            compute_input,
            compute_infer,
            compute_output,
            cache_hit,
            cache_miss,
        ] {
            duration.get_or_insert_default();
        }
        ModelStatistics {
            name: self.spec.name.clone(),
            version: self.version.clone(),
            ..statistics
        }
    }

    pub fn reset_statistics(&self) {
        *self.statistics.lock() = ModelStatistics::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_t4_is_within_15_percent_of_the_published_throughputs() {
        // Items a second at concurrency 4 and batches of 4 to 64, from arXiv:2402.15366.
        let published = [
            ("particlenet_AK4", [1578.0, 1817.0, 2011.0, 2141.0, 2208.0]),
            ("deeptau_nosplit", [1127.0, 1306.0, 1445.0, 1434.0, 1555.0]),
            ("deepmet", [3748.0, 4583.0, 4670.0, 4694.0, 4563.0]),
        ];
        for (name, rates) in published {
            let model = Model::new(
                specs().into_iter().find(|spec| spec.name == name).unwrap(),
                1,
                Profile::T4,
            );
            for (batch, rate) in [4, 8, 16, 32, 64].into_iter().zip(rates) {
                // Four requests in flight run as two alternating batches.
                let rows = 2 * batch;
                let emulated = rows as f64 / model.batch_time(rows, rows * 1220).as_secs_f64();
                assert!((emulated / rate - 1.0).abs() < 0.15, "{name} at {batch}: {emulated}");
            }
        }
    }

    #[test]
    fn outputs_depend_on_the_inputs_and_the_version() {
        let output = |version, input: &'static [u8]| {
            expected_output("m", version, &[Bytes::from_static(input)], 4)
        };
        assert_eq!(output("1", b"a"), output("1", b"a"));
        assert_ne!(output("1", b"a"), output("1", b"b"));
        assert_ne!(output("1", b"a"), output("2", b"a"));
    }
}
