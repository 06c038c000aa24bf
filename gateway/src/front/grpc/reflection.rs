//! Lets tools such as grpcurl discover the services.

use prost::Message;
use tidegate_protos::{
    Code, DESCRIPTORS, FileDescriptor, Status,
    grpc::Reply,
    reflection::{
        server_reflection_request::MessageRequest, server_reflection_response::MessageResponse, *,
    },
};

use super::{Reader, Writer};
use crate::{
    calls::inference::{GrpcCall, unparsable},
    front::api::Api,
};

pub async fn serve(
    api: &Api,
    GrpcCall { caller, .. }: GrpcCall,
    mut reader: Reader,
    writer: Writer,
) {
    let Some(writer) = writer.into_stream(Default::default()) else { return };
    let answer_all = async {
        while let Some(body) = reader.message(&caller).await? {
            let request =
                ServerReflectionRequest::decode(body.bytes.clone()).map_err(unparsable)?;
            let message_response = Some(answer(request.message_request.as_ref()));
            let response = ServerReflectionResponse {
                valid_host: request.host.clone(),
                original_request: Some(request),
                message_response,
            };
            writer.send(Reply::new(&response).framed);
            caller.account.unclogged().await;
        }
        Ok(())
    };
    let ended = api.stopping.run_until_cancelled(answer_all).await;
    writer.finish(
        &ended
            .unwrap_or_else(|| Err(Status::unavailable("Server exiting")))
            .err()
            .unwrap_or(Status::OK),
    );
}

fn answer(request: Option<&MessageRequest>) -> MessageResponse {
    let file = match request {
        Some(MessageRequest::ListServices(_)) => {
            let service = DESCRIPTORS
                .services()
                .map(|service| ServiceResponse { name: service.full_name().into() })
                .collect();
            return MessageResponse::ListServicesResponse(ListServiceResponse { service });
        }
        Some(MessageRequest::AllExtensionNumbersOfType(name))
            if DESCRIPTORS.get_message_by_name(name).is_some() =>
        {
            let none = ExtensionNumberResponse {
                base_type_name: name.clone(),
                extension_number: Vec::new(),
            };
            return MessageResponse::AllExtensionNumbersResponse(none);
        }
        Some(MessageRequest::FileByFilename(name)) => DESCRIPTORS.get_file_by_name(name),
        // A method or field is found by the service or message that holds it.
        Some(MessageRequest::FileContainingSymbol(symbol)) => {
            file_of(symbol).or_else(|| file_of(symbol.rsplit_once('.')?.0))
        }
        _ => None,
    };
    let Some(file) = file else {
        return MessageResponse::ErrorResponse(ErrorResponse {
            error_code: Code::NOT_FOUND.0.into(),
            error_message: "not found".into(),
        });
    };
    let files = std::iter::once(file.clone()).chain(file.dependencies());
    MessageResponse::FileDescriptorResponse(FileDescriptorResponse {
        file_descriptor_proto: files.map(|file| file.encode_to_vec().into()).collect(),
    })
}

fn file_of(symbol: &str) -> Option<FileDescriptor> {
    (DESCRIPTORS.get_service_by_name(symbol).map(|service| service.parent_file()))
        .or_else(|| DESCRIPTORS.get_message_by_name(symbol).map(|message| message.parent_file()))
        .or_else(|| DESCRIPTORS.get_enum_by_name(symbol).map(|found| found.parent_file()))
}
