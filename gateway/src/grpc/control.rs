//! The unary calls other than inference.

use prost::Message;
use tidegate_protos::{
    Code, Rope, Status,
    grpc::{Reply, frame},
    health::{HealthCheckResponse, health_check_response::ServingStatus},
    inference::*,
    method,
};

use super::{Call, Reader, Writer, unparsable};
use crate::{
    control::{
        self,
        fan_out::{self, Subject},
        statistics,
    },
    upstream::Rpc,
};

pub const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";

pub async fn serve(call: Call, path: &str, reader: Reader, mut writer: Writer) {
    let work = async { answer(&call, path, &reader.only_message(&call.client).await?.bytes).await };
    if let Some(reply) = writer.unless_cancelled(work).await {
        writer.reply(reply.unwrap_or_else(Reply::from));
    }
}

fn decode<M: Message + Default>(message: &Rope) -> Result<M, Status> {
    M::decode(message.clone()).map_err(unparsable)
}

async fn answer(call: &Call, path: &str, message: &Rope) -> Result<Reply, Status> {
    let (client, view) = (&*call.client, call.client.view());
    // The requests about one model all have the same two fields.
    let named = || decode(message).map(|ModelReadyRequest { name, version }| (name, version));
    Ok(match path {
        method!("ServerLive") => Reply::new(&ServerLiveResponse { live: true }),
        method!("ServerReady") => Reply::new(&ServerReadyResponse { ready: client.is_ready() }),
        HEALTH_CHECK => {
            let status =
                if client.is_ready() { ServingStatus::Serving } else { ServingStatus::NotServing };
            Reply::new(&HealthCheckResponse { status: status.into() })
        }
        method!("ServerMetadata") => Reply::new(&control::server_metadata(client)),
        method!("ModelReady") => {
            let (name, version) = named()?;
            Reply::new(&ModelReadyResponse { ready: control::model_ready(&view, &name, &version)? })
        }
        method!("ModelMetadata") => {
            let (name, version) = named()?;
            Reply::new(&control::model_metadata(&view, &name, &version)?)
        }
        method!("ModelConfig") => {
            let (name, version) = named()?;
            let config =
                control::config_holder(&view, &name, &version)?.description.encoded_config.clone();
            Reply { framed: frame(config.into(), false), ..Status::OK.into() }
        }
        method!("ModelStatistics") => {
            let (name, version) = named()?;
            Reply::new(&statistics::merged(client, &name, &version).await?)
        }
        method!("RepositoryIndex") => {
            match decode::<RepositoryIndexRequest>(message)?.repository_name.as_str() {
                "" => Reply::new(&control::index(client)?),
                _ => {
                    return Err(Status::new(
                        Code::UNIMPLEMENTED,
                        "'repository_name' specification is not supported",
                    ));
                }
            }
        }
        method!("RepositoryModelLoad") => {
            let model = decode::<RepositoryModelLoadRequest>(message)?.model_name;
            forward(call, method!("RepositoryModelLoad"), message, Subject::Model(&model), true)
                .await?
        }
        method!("RepositoryModelUnload") => {
            let model = decode::<RepositoryModelUnloadRequest>(message)?.model_name;
            forward(call, method!("RepositoryModelUnload"), message, Subject::Model(&model), true)
                .await?
        }
        method!("TraceSetting") => {
            let request: TraceSettingRequest = decode(message)?;
            forward(
                call,
                method!("TraceSetting"),
                message,
                Subject::Settings(&request.model_name),
                !request.settings.is_empty(),
            )
            .await?
        }
        method!("LogSettings") => {
            let changes = !decode::<LogSettingsRequest>(message)?.settings.is_empty();
            forward(call, method!("LogSettings"), message, Subject::Settings(""), changes).await?
        }
        method!("SystemSharedMemoryStatus") => {
            control::shared_memory_status("system", &named()?.0).map(|()| Reply::new(&()))?
        }
        method!("CudaSharedMemoryStatus") => {
            control::shared_memory_status("cuda", &named()?.0).map(|()| Reply::new(&()))?
        }
        method!("SystemSharedMemoryUnregister") | method!("CudaSharedMemoryUnregister") => {
            Reply::new(&())
        }
        method!("SystemSharedMemoryRegister") | method!("CudaSharedMemoryRegister") => {
            return Err(control::no_shared_memory());
        }
        _ => return Err(Status::new(Code::UNIMPLEMENTED, "")),
    })
}

async fn forward(
    call: &Call,
    path: &'static str,
    message: &Rope,
    subject: Subject<'_>,
    changes: bool,
) -> Result<Reply, Status> {
    let send = |backend: std::sync::Arc<crate::upstream::Backend>| async move {
        let (headers, framed) = (call.headers.clone(), frame(message.clone(), false));
        let reply = backend
            .upstream
            .unary(Rpc { path, headers, framed, reply_limit: Reply::CONTROL_LIMIT })
            .await?;
        if reply.status.is_ok() { Ok(reply) } else { Err(reply.status) }
    };
    fan_out::forward(&call.client, subject, changes, send).await
}
