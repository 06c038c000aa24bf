//! What the emulator answers, apart from how gRPC and HTTP spell it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::bail;
use tidegate_protos::{
    Code, Status,
    inference::{
        model_infer_response::InferOutputTensor, repository_index_response::ModelIndex, *,
    },
    tensor::element_count,
};
use tokio::sync::{oneshot, watch};

use crate::{
    Options, Profile,
    check::check,
    device::{Devices, Work},
    model::{Model, expected_output, specs},
};

/// A way to misbehave, for tests of what is in front of the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Its ports are closed, and its statistics are lost.
    Crashed,
    /// It answers nothing, as a stopped process.
    Frozen,
    /// It looks well, and no batch starts.
    HungGpu,
    /// Every inference fails at once.
    Failing,
    QueueFull,
    Draining,
    Unloaded,
}

pub struct Server {
    /// Each model's versions stand together, lowest first.
    pub models: Vec<Arc<Model>>,
    pub devices: Arc<Devices>,
    pub profile: Profile,
    pub gpus: u8,
    fault: watch::Sender<Option<Fault>>,
}

impl Server {
    pub fn start(options: &Options) -> anyhow::Result<Arc<Server>> {
        let (mut specs, profile, gpus) = (specs(), options.profile, options.gpus);
        if let Some(unknown) =
            options.models.iter().find(|name| specs.iter().all(|spec| spec.name != **name))
        {
            bail!(
                "there is no model '{unknown}'; there are: {}",
                specs.iter().map(|spec| &*spec.name).collect::<Vec<_>>().join(", ")
            );
        }
        specs.retain(|spec| options.models.is_empty() || options.models.contains(&spec.name));
        let models = specs.iter().flat_map(|spec| {
            (1..=spec.versions.unwrap_or(1))
                .map(move |version| Arc::new(Model::new(spec.clone(), version, profile)))
        });
        Ok(Arc::new(Server {
            models: models.collect(),
            devices: Devices::start(gpus),
            profile,
            gpus,
            fault: watch::Sender::default(),
        }))
    }

    pub fn set_fault(&self, fault: Option<Fault>) {
        self.fault.send_replace(fault);
        self.devices.set_hung(matches!(fault, Some(Fault::HungGpu | Fault::Frozen)));
        if fault == Some(Fault::Crashed) {
            self.models.iter().for_each(|model| model.reset_statistics());
        }
    }

    fn has(&self, fault: Fault) -> bool {
        *self.fault.borrow() == Some(fault)
    }

    /// Every call begins here.
    pub async fn enter(&self) -> Result<(), Status> {
        if self.has(Fault::Frozen) {
            let _ = self.fault.subscribe().wait_for(|fault| *fault != Some(Fault::Frozen)).await;
        }
        if self.has(Fault::Draining) { Err(Status::unavailable("Server exiting")) } else { Ok(()) }
    }

    pub fn metadata(&self) -> ServerMetadataResponse {
        let extensions =
            ["model_configuration", "binary_tensor_data", "statistics"].map(String::from).into();
        ServerMetadataResponse {
            name: "tidegate-emulator".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            extensions,
        }
    }

    pub fn index(&self) -> RepositoryIndexResponse {
        let state = if self.has(Fault::Unloaded) { "UNAVAILABLE" } else { "READY" };
        let entry = |model: &Arc<Model>| ModelIndex {
            name: model.spec.name.clone(),
            version: model.version.clone(),
            state: state.into(),
            reason: String::new(),
        };
        RepositoryIndexResponse { models: self.models.iter().map(entry).collect() }
    }

    fn matching(&self, name: &str, version: &str) -> impl DoubleEndedIterator<Item = &Arc<Model>> {
        self.models.iter().filter(move |model| {
            model.spec.name == name && (version.is_empty() || model.version == version)
        })
    }

    pub fn find(&self, name: &str, version: &str) -> Result<Arc<Model>, Status> {
        let unknown = |what: &str| Err(Status::unknown_model(Code::NOT_FOUND, name, what));
        match self.matching(name, version).next_back() {
            Some(_) if self.has(Fault::Unloaded) => unknown("has no available versions"),
            Some(model) => Ok(model.clone()),
            None if self.matching(name, "").next().is_some() => {
                unknown(&format!("version {version} is not found"))
            }
            None => unknown("is not found"),
        }
    }

    pub fn model_metadata(
        &self,
        name: &str,
        version: &str,
    ) -> Result<ModelMetadataResponse, Status> {
        Ok(self
            .find(name, version)?
            .metadata(self.matching(name, version).map(|model| model.version.clone()).collect()))
    }

    pub fn statistics(&self, name: &str, version: &str) -> Result<ModelStatisticsResponse, Status> {
        let models: Vec<_> = if name.is_empty() {
            self.models.iter().collect()
        } else {
            self.matching(name, version).collect()
        };
        if models.is_empty() {
            return Err(Status::invalid(format!("requested model '{name}' is not available")));
        }
        Ok(ModelStatisticsResponse {
            model_stats: models.into_iter().map(|model| model.statistics()).collect(),
        })
    }

    pub async fn infer(&self, request: ModelInferRequest) -> Result<ModelInferResponse, Status> {
        let model = self.find(&request.model_name, &request.model_version)?;
        let checked = check(&model.spec, &request)?;
        if self.has(Fault::Failing) {
            return Err(Status::new(Code::INTERNAL, "emulated fault: the GPU has failed"));
        }
        let (rows, elements) =
            (checked.rows, checked.data.iter().map(|data| data.len() as u64 / 4).sum());
        let full = || Status::unavailable("Exceeds maximum queue size");
        if self.has(Fault::QueueFull) {
            return Err(full());
        } else if self.profile == Profile::Instant && !self.has(Fault::HungGpu) {
            model.record(rows, Duration::ZERO, std::iter::once(Duration::ZERO));
        } else {
            let (done, finished) = oneshot::channel();
            let work = Work {
                model: model.clone(),
                rows,
                elements,
                dims: checked.dims,
                arrived: Instant::now(),
                done,
            };
            self.devices.submit(work).then_some(()).ok_or_else(full)?;
            finished.await.map_err(|_| Status::unavailable("Server exiting"))?;
        }

        let mut response = ModelInferResponse {
            model_name: request.model_name,
            model_version: model.version.clone(),
            id: request.id,
            ..Default::default()
        };
        let is_wanted = |name: &String| {
            request.outputs.is_empty() || request.outputs.iter().any(|output| output.name == *name)
        };
        for (name, dims) in model.spec.outputs.iter().filter(|(name, _)| is_wanted(name)) {
            let shape = [&[rows as i64], &dims[..]].concat();
            let data = expected_output(
                &model.spec.name,
                &model.version,
                &checked.data,
                element_count(&shape) as usize,
            );
            response.outputs.push(InferOutputTensor {
                name: name.clone(),
                datatype: "FP32".into(),
                shape,
                ..Default::default()
            });
            response.raw_output_contents.push(data.into());
        }
        Ok(response)
    }
}
