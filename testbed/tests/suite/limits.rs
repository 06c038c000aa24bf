//! Each stated limit, met by a client on loopback.

use bytes::Bytes;
use futures_util::future::try_join_all;
use h2::client::{ResponseFuture, SendRequest};
use prost::Message;
use testbed::{
    checked::{Client, connect_grpc, echo_request},
    gateway::{Gateway, eventually},
};
use tidegate_emulator::{Emulator, Fault, Options, Profile};
use tidegate_protos::{
    Status,
    grpc::frame,
    inference::{ModelInferRequest, model_infer_request::InferInputTensor},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tonic::{Code, codec::CompressionEncoding};

async fn start(limits: &str) -> (Emulator, Gateway) {
    let server = Emulator::start(Options::new(Profile::Instant, 1)).unwrap();
    let gateway = Gateway::start(
        crate::program(),
        &[("p", std::slice::from_ref(&server))],
        &format!("limits = {{ {limits} }}"),
    )
    .await
    .unwrap();
    (server, gateway)
}

async fn assert_serves(gateway: &Gateway) {
    Client::Unary(connect_grpc(gateway.grpc).await.unwrap())
        .check(echo_request(1, 50_000))
        .await
        .unwrap();
    Client::http(gateway.http).await.unwrap().check(echo_request(2, 50_000)).await.unwrap();
}

/// Sends `request`, and returns all that comes back until the gateway closes the connection.
async fn raw_http(gateway: &Gateway, request: &str) -> String {
    let (mut stream, mut response) =
        (TcpStream::connect(gateway.http).await.unwrap(), String::new());
    stream.write_all(request.as_bytes()).await.unwrap();
    stream.read_to_string(&mut response).await.unwrap();
    response
}

fn post(length: usize, body: &str) -> String {
    format!(
        "POST /v2/models/echo/infer HTTP/1.1\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}"
    )
}

/// 1.5 MB, with a reply of 32 kB.
fn facile_request() -> ModelInferRequest {
    let input = InferInputTensor {
        name: "input".into(),
        datatype: "FP32".into(),
        shape: vec![8000, 47],
        ..Default::default()
    };
    ModelInferRequest {
        model_name: "facile_all_v2".into(),
        inputs: vec![input],
        ..echo_request(0, 47 * 4000)
    }
}

/// A client that takes no reply bytes unless it is made to.
async fn raw_grpc(gateway: &Gateway) -> SendRequest<Bytes> {
    let (sender, connection) =
        h2::client::handshake(TcpStream::connect(gateway.grpc).await.unwrap()).await.unwrap();
    tokio::spawn(connection);
    sender
}

async fn begin(
    sender: &SendRequest<Bytes>,
    data: Bytes,
    ends: bool,
) -> (ResponseFuture, h2::SendStream<Bytes>) {
    let request = http::Request::post("http://gateway/inference.GRPCInferenceService/ModelInfer")
        .body(())
        .unwrap();
    let (response, mut body) =
        sender.clone().ready().await.unwrap().send_request(request, false).unwrap();
    body.send_data(data, ends).unwrap();
    (response, body)
}

#[tokio::test]
async fn an_oversized_message_is_refused_also_after_inflation() {
    let (_server, gateway) = start("message_size = \"1MiB\"").await;
    let plain = connect_grpc(gateway.grpc).await.unwrap();
    for mut client in [plain.clone(), plain.send_compressed(CompressionEncoding::Gzip)] {
        let status = client.model_infer(echo_request(0, 200_000)).await.unwrap_err();
        assert!(
            status.code() == Code::ResourceExhausted
                && status.message().contains("limits.message_size"),
            "{status}"
        );
        client.model_infer(echo_request(0, 100_000)).await.unwrap();
    }
    let error = Client::http(gateway.http)
        .await
        .unwrap()
        .check(echo_request(0, 2_000_000))
        .await
        .unwrap_err()
        .to_string();
    assert!(error.starts_with("400") && error.contains("limits.message_size"), "{error}");
}

#[tokio::test]
async fn deep_json_is_refused() {
    let (_server, gateway) = start("").await;
    let json = format!("{{\"inputs\":{}", "[".repeat(5000));
    let response = raw_http(&gateway, &post(json.len(), &json)).await;
    assert!(
        response.contains("400 Bad Request") && response.contains("100 levels (limits.json_depth)"),
        "{response}"
    );
}

#[tokio::test]
async fn a_connection_over_the_limit_is_told_why() {
    let (_server, gateway) = start("connections = 1").await;
    let mut first = Client::http(gateway.http).await.unwrap();
    first.check(echo_request(0, 1)).await.unwrap();
    assert!(raw_http(&gateway, &post(0, "")).await.contains("limits.connections"));
    let status = connect_grpc(gateway.grpc)
        .await
        .unwrap()
        .model_infer(echo_request(0, 1))
        .await
        .unwrap_err();
    assert!(status.message().contains("limits.connections"), "{status}");
    first.check(echo_request(1, 1)).await.unwrap();
}

#[tokio::test]
async fn calls_beyond_the_stream_limit_wait_in_the_client() {
    let (mut server, gateway) = start("streams = 4").await;
    let grpc = connect_grpc(gateway.grpc).await.unwrap();
    Client::Unary(grpc.clone()).check(echo_request(0, 1)).await.unwrap();
    server.set_fault(Some(Fault::HungGpu)).unwrap();
    let calls = try_join_all(
        (0..40)
            .map(async |number| Client::Unary(grpc.clone()).check(echo_request(number, 1)).await),
    );
    let release = async {
        let held = async || {
            Ok::<_, anyhow::Error>(
                gateway.metric("tidegate_backend_in_flight").await?
                    + gateway.metric("tidegate_queue_length").await?,
            )
        };
        eventually("the limit to be reached", async || Ok(held().await? >= 4.0)).await?;
        assert_eq!(held().await?, 4.0);
        Ok(server.set_fault(None)?)
    };
    tokio::try_join!(calls, release).unwrap();
}

#[tokio::test]
async fn stalled_senders_are_cut_off_and_idle_clients_are_not() {
    let (_server, gateway) = start("slow_peer = \"1s\"").await;
    let grpc = connect_grpc(gateway.grpc).await.unwrap();
    let mut idle = [
        Client::http(gateway.http).await.unwrap(),
        Client::stream(grpc.clone()).await.unwrap(),
        Client::Unary(grpc),
    ];
    try_join_all(idle.iter_mut().map(|client| client.check(echo_request(0, 1)))).await.unwrap();

    assert_eq!(raw_http(&gateway, "POST /v2/mod").await, "");
    assert!(raw_http(&gateway, &post(100, "{")).await.contains("limits.slow_peer"));
    let (response, _body) =
        begin(&raw_grpc(&gateway).await, Bytes::from_static(&[0, 0, 0, 1, 0, 9]), false).await;
    assert!(
        Status::from_trailers(response.await.unwrap().headers())
            .unwrap()
            .message
            .contains("limits.slow_peer")
    );
    try_join_all(idle.iter_mut().map(|client| client.check(echo_request(1, 1)))).await.unwrap();
}

#[tokio::test]
async fn huge_declared_messages_hold_no_memory() {
    let (_server, gateway) = start("slow_peer = \"1h\"").await;
    let (sender, mut open) = (raw_grpc(&gateway).await, Vec::new());
    for _ in 0..50 {
        let mut http = TcpStream::connect(gateway.http).await.unwrap();
        http.write_all(post(256 << 20, "").as_bytes()).await.unwrap();
        open.push((http, begin(&sender, Bytes::from_static(&[0, 16, 0, 0, 0]), false).await));
    }
    assert_serves(&gateway).await;
    eventually("the budget to be empty", async || {
        Ok(gateway.metric("tidegate_memory_used_bytes").await? == 0.0)
    })
    .await
    .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn many_times_the_budget_is_served_and_waiting_does_not_count_as_slow() {
    let (mut server, gateway) =
        start("message_size = \"4MiB\", memory = \"16MiB\", slow_peer = \"2s\"").await;
    server.set_fault(Some(Fault::HungGpu)).unwrap();
    let mut clients = Vec::new();
    for _ in 0..8 {
        // Calls that share a connection interleave, which is where half-read bodies can deadlock.
        let grpc = connect_grpc(gateway.grpc).await.unwrap();
        clients.extend([
            Client::http(gateway.http).await.unwrap(),
            Client::stream(grpc.clone()).await.unwrap(),
        ]);
        clients.extend((0..8).map(|_| Client::Unary(grpc.clone())));
    }
    let calls = clients.into_iter().zip(0..).map(async |(mut client, number)| {
        client.check(echo_request(number, 40_000 * (1 + number as usize % 12))).await?;
        client.check(echo_request(number + 1000, 100_000)).await
    });
    let release = async {
        eventually("senders to be throttled", async || {
            Ok(gateway.metric("tidegate_throttled_requests").await? > 0.0)
        })
        .await?;
        // Longer than a sender may stall.
        tokio::time::sleep(std::time::Duration::from_secs(3)).await;
        assert!(gateway.metric("tidegate_memory_used_bytes").await? < f64::from(17 << 20));
        Ok(server.set_fault(None)?)
    };
    let all = async { tokio::try_join!(try_join_all(calls), release) };
    tokio::time::timeout(std::time::Duration::from_secs(120), all)
        .await
        .expect("a deadlock")
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_reads_no_replies_is_held_back_alone() {
    let (server, gateway) = start("message_size = \"8MiB\", memory = \"64MiB\"").await;
    let (framed, sender, mut calls) = (
        frame(facile_request().encode_to_vec().into(), false).to_bytes(),
        raw_grpc(&gateway).await,
        Vec::new(),
    );
    for _ in 0..200 {
        calls.push(begin(&sender, framed.clone(), true).await);
    }
    eventually("the deaf client to be throttled", async || {
        // How many are served first depends on how its bodies interleave.
        Ok(server.served() > 0 && gateway.metric("tidegate_throttled_requests").await? > 0.0)
    })
    .await
    .unwrap();
    assert_serves(&gateway).await;
    assert!(
        server.served() < 200
            && gateway.metric("tidegate_memory_used_bytes").await.unwrap() < f64::from(64 << 20)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn replies_that_wait_for_their_turn_in_a_stream_are_bounded() {
    let start = |model: &str| {
        Emulator::start(Options { models: vec![model.into()], ..Options::new(Profile::Instant, 1) })
            .unwrap()
    };
    let mut servers = [start("echo"), start("facile_all_v2")];
    let limits = "limits = { message_size = \"8MiB\", memory = \"64MiB\" }";
    let gateway = Gateway::start(crate::program(), &[("p", &servers)], limits).await.unwrap();
    servers[0].set_fault(Some(Fault::HungGpu)).unwrap();
    let requests =
        std::iter::once(echo_request(0, 1)).chain(std::iter::repeat_n(facile_request(), 100));
    let mut grpc = connect_grpc(gateway.grpc).await.unwrap();
    let mut replies =
        grpc.model_stream_infer(futures_util::stream::iter(requests)).await.unwrap().into_inner();

    eventually("the stream to be held back", async || {
        Ok(gateway.metric("tidegate_throttled_requests").await? > 0.0 && servers[1].served() >= 28)
    })
    .await
    .unwrap();
    assert!(servers[1].served() < 100);
    servers[0].set_fault(None).unwrap();
    for expected in std::iter::once("echo").chain(["facile_all_v2"; 100]) {
        assert_eq!(
            replies.message().await.unwrap().unwrap().infer_response.unwrap().model_name,
            expected
        );
    }
}

#[tokio::test]
async fn a_reset_flood_is_told_to_calm_down() {
    let (_server, gateway) = start("streams = 8").await;
    let frame = |kind: u8, flags: u8, stream: u32, payload: &[u8]| {
        [&[0, 0, payload.len() as u8, kind, flags], &stream.to_be_bytes()[..], payload].concat()
    };
    let mut flood = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &frame(4, 0, 0, &[])[..]].concat();
    for stream in (1..200).step_by(2) {
        // POST, http and / from the static table; then CANCEL.
        flood.extend(
            [frame(1, 4, stream, &[0x83, 0x86, 0x84]), frame(3, 0, stream, &[0, 0, 0, 8])].concat(),
        );
    }
    let (mut stream, mut response) = (TcpStream::connect(gateway.grpc).await.unwrap(), Vec::new());
    stream.write_all(&flood).await.unwrap();
    stream.read_to_end(&mut response).await.unwrap();
    assert!(String::from_utf8_lossy(&response).contains("too_many_resets"));
    assert_serves(&gateway).await;
}
