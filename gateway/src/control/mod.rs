//! The calls other than inference, apart from how gRPC and HTTP spell them.

mod counters;
mod ensemble;
pub mod fan_out;
pub mod statistics;

use std::sync::Arc;

use tidegate_protos::{
    Code, Status,
    inference::{
        ModelMetadataResponse, RepositoryIndexResponse, ServerMetadataResponse,
        repository_index_response::ModelIndex,
    },
};

use crate::{
    base::names::Version,
    catalog::{Holder, View},
    client::Client,
};

pub fn server_metadata(client: &Client) -> ServerMetadataResponse {
    let allowed = client.tenant.rules.load().control;
    let extensions = [
        ("classification", true),
        ("sequence", true),
        ("model_repository", allowed.models),
        ("model_repository(unload_dependents)", allowed.models),
        ("schedule_policy", true),
        ("model_configuration", true),
        ("binary_tensor_data", true),
        ("parameters", true),
        ("statistics", true),
        ("trace", allowed.settings),
        ("logging", allowed.settings),
    ];
    let view = client.view();
    ServerMetadataResponse {
        name: "tidegate".into(),
        version: env!("CARGO_PKG_VERSION").into(),
        extensions: extensions
            .into_iter()
            .filter(|&(name, works)| works && view.has_extension(name))
            .map(|(name, _)| name.into())
            .collect(),
    }
}

/// Only a malformed version is an error.
pub fn model_ready(view: &View, name: &str, version: &str) -> Result<bool, Status> {
    match view.resolve(name, version) {
        Ok(_) => Ok(true),
        Err(_) => Version::requested(version).map(|_| false),
    }
}

pub fn model_metadata(
    view: &View,
    name: &str,
    version: &str,
) -> Result<ModelMetadataResponse, Status> {
    let model = view.resolve(name, version)?;
    let listed = view.versions_of(name).filter(|other| version.is_empty() || other.id == model.id);
    let versions = listed
        .map(|model| model.version.to_string())
        .filter(|version| !version.is_empty())
        .collect();
    Ok(ModelMetadataResponse { versions, ..model.description().metadata.clone() })
}

/// The first holder that has a configuration, so that every client sees the same one.
pub fn config_holder(view: &View, name: &str, version: &str) -> Result<Arc<Holder>, Status> {
    let holder = view
        .holders(view.resolve(name, version)?)
        .find(|holder| holder.description.config.is_some());
    let message = || format!("model '{name}' is on servers that do not offer its configuration");
    holder.cloned().ok_or_else(|| Status::new(Code::UNIMPLEMENTED, message()))
}

/// Lists only what can be served, since CMS jobs read the names alone.
pub fn index(client: &Client) -> Result<RepositoryIndexResponse, Status> {
    admit_job(client)?;
    let view = client.view();
    let models = view.versions().map(|model| ModelIndex {
        name: model.name.clone(),
        version: model.version.to_string(),
        state: "READY".into(),
        reason: String::new(),
    });
    Ok(RepositoryIndexResponse { models: models.collect() })
}

/// A job asks for the index before it does any work, so this is the one safe place to refuse it.
fn admit_job(Client { gateway, tenant, .. }: &Client) -> Result<(), Status> {
    let Some(limit) = tenant.rules.load().admit_below else { return Ok(()) };
    let delay = gateway.dispatcher.tenant(tenant.id).queue_delay;
    if delay <= limit.as_secs_f64() {
        return Ok(());
    }
    Err(Status::unavailable(format!(
        "the gateway admits no new jobs of tenant '{}' for now: its requests wait {delay:.1} s, and the limit is {} (admit_below)",
        tenant.name,
        humantime::format_duration(limit)
    )))
}

pub fn no_shared_memory() -> Status {
    let message = "shared memory does not work through a gateway, since the servers run on other hosts; send tensors in the request";
    Status::new(Code::UNIMPLEMENTED, message)
}

/// No region ever exists.
pub fn shared_memory_status(kind: &str, region: &str) -> Result<(), Status> {
    match region {
        "" => Ok(()),
        _ => Err(Status::new(
            Code::NOT_FOUND,
            format!("Unable to find {kind} shared memory region: '{region}'"),
        )),
    }
}
