use prost::Message;
use tidegate_protos::{
    Code, Rope, Status,
    grpc::{Channel, Reply, frame},
    inference::*,
    method,
};

use crate::app::rig::{Act, Rig, SECOND, Server, headers, infer, model, request};

/// Sends all requests on one stream. Gives each reply's id and error, and the stream's status.
async fn stream(
    channel: &Channel,
    requests: &[ModelInferRequest],
    given: &[(&'static str, &str)],
) -> (Vec<String>, Status) {
    let mut framed = Rope::default();
    requests.iter().for_each(|request| framed.append(Reply::new(request).framed));
    let mut call = channel.call(method!("ModelStreamInfer"), headers(given), framed).await.unwrap();
    let mut replies = Vec::new();
    while let Some(message) = call.message(1 << 20).await.unwrap() {
        let reply = ModelStreamInferResponse::decode(message).unwrap();
        replies.push(reply.infer_response.unwrap_or_default().id + &reply.error_message);
    }
    (replies, call.finish().await.unwrap().status)
}

#[tokio::test(start_paused = true)]
async fn a_request_reaches_its_server_with_a_version_and_without_its_credential() {
    let server = Server::with(vec![(model("m"), "9"), (model("m"), "10")], []);
    let rig = Rig::start(&[&server], "[tenants.ada]\ntokens = ['secret']").await;
    let (channel, given) =
        (rig.grpc().await, headers(&[("authorization", "Bearer secret"), ("job", "7")]));
    let framed = Reply::new(&request("m", "first")).framed;
    let reply = channel.unary(method!("ModelInfer"), given, framed, 1 << 20).await.unwrap();
    assert_eq!(
        reply.trailers["server-timing"],
        "queue;dur=0.000, backend;dur=1.000, pool;desc=\"main\""
    );
    let response: ModelInferResponse = reply.decode().unwrap();
    assert_eq!((&*response.id, &*response.model_version), ("first", "10"));
    let seen = &server.state().grpc_requests[0].0;
    assert!(seen["job"] == "7" && !seen.contains_key("authorization"));
}

#[tokio::test(start_paused = true)]
async fn a_stranger_may_only_ask_about_health() {
    let rig = Rig::start(&[&Server::new([])], "[tenants.ada]\ntokens = ['secret']").await;
    let channel = rig.grpc().await;
    assert_eq!(
        channel.ask(method!("ServerReady"), &()).await,
        Ok(ServerReadyResponse { ready: true })
    );
    for path in [method!("ModelInfer"), method!("RepositoryIndex"), method!("ServerMetadata")] {
        assert_eq!(channel.ask::<()>(path, &()).await.unwrap_err().code, Code::UNAUTHENTICATED);
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_call_is_refused_and_its_connection_goes_on() {
    let server = Server::new([]);
    let rig = Rig::start(&[&server], "[limits]\nmessage_size = '1KiB'").await;
    let channel = rig.grpc().await;
    for (framed, code, words) in [
        (Rope::default(), Code::INTERNAL, "no request message"),
        (vec![0, 0, 0, 0, 9, 1].into(), Code::INTERNAL, "in the middle of a message"),
        (frame(vec![0xff; 4].into(), false), Code::INTERNAL, "Unable to parse request"),
        (frame(vec![0; 4].into(), true), Code::INTERNAL, "no grpc-encoding"),
        (frame(vec![0; 1025].into(), false), Code::RESOURCE_EXHAUSTED, "limits.message_size"),
    ] {
        let status =
            channel.unary(method!("ModelInfer"), headers(&[]), framed, 1024).await.unwrap().status;
        assert!(status.code == code && status.message.contains(words), "{status:?}");
    }
    assert!(infer(&channel, &request("m", ""), &[]).await.is_ok());
    assert_eq!((server.attempts(), rig.parts.budget.used()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_sender_that_stalls_is_given_up() {
    let rig = Rig::start(&[&Server::new([])], "").await;
    let (mut body, call) =
        rig.grpc().await.start(method!("ModelInfer"), headers(&[])).await.unwrap();
    body.send_data(vec![0, 0, 0, 0, 9, 1].into(), false).unwrap();
    let status = call.await.unwrap().finish().await.unwrap().status;
    assert!(status.code == Code::DEADLINE_EXCEEDED && status.message.contains("limits.slow_peer"));
}

#[tokio::test(start_paused = true)]
async fn a_stream_answers_in_order_with_its_errors_in_band() {
    let server = Server::new([Act::Serve(SECOND)]);
    let rig = Rig::start(&[&server], "window = 8").await;
    let requests = [request("m", "slow"), request("x", "lost: "), request("m", "quick")];
    let (replies, status) = stream(&rig.grpc().await, &requests, &[]).await;
    assert_eq!(replies, ["slow", "lost: Request for unknown model: 'x' is not found", "quick"]);
    assert!(status.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_decoupled_reply_that_breaks_off_is_an_error_and_is_not_repeated() {
    let policy = Some(ModelTransactionPolicy { decoupled: true });
    let server = Server::with(
        vec![(ModelConfig { model_transaction_policy: policy, ..model("m") }, "1")],
        [],
    );
    let rig = Rig::start(&[&server], "").await;
    let (channel, lost) = (rig.grpc().await, "the server was lost in mid-reply: reset");
    assert_eq!(
        stream(&channel, &[request("m", "")], &[]).await,
        (vec!["".into(), lost.into()], Status::OK)
    );
    let as_status = stream(&channel, &[request("m", "")], &[("triton_grpc_error", "true")]).await;
    assert_eq!((as_status, server.attempts()), ((vec!["".into()], Status::unavailable(lost)), 2));
}

#[tokio::test(start_paused = true)]
async fn an_open_connection_follows_a_withdrawal() {
    let tenant = |token| format!("[tenants.ada]\ntokens = ['{token}']");
    let rig = Rig::start(&[&Server::new([])], &tenant("old")).await;
    let (channel, request, old) =
        (rig.grpc().await, request("m", ""), [("authorization", "Bearer old")]);
    assert!(infer(&channel, &request, &old).await.is_ok());
    rig.reload(&(crate::app::rig::pool([0]) + &tenant("new"))).await;
    assert_eq!(infer(&channel, &request, &old).await.unwrap_err().code, Code::UNAUTHENTICATED);
}

#[tokio::test(start_paused = true)]
async fn shutdown_finishes_what_was_accepted() {
    let rig = Rig::start(&[&Server::new([Act::Serve(5 * SECOND)])], "").await;
    let stop = async {
        tokio::time::sleep(SECOND).await;
        rig.fronts.api.stopping.cancel();
    };
    assert!(tokio::join!(rig.infer("m"), stop).0.is_ok());
}
