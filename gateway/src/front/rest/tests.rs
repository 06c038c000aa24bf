use tidegate_protos::{Code, Status};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::Instant,
};

use crate::{
    app::rig::{Act, Rig, Server},
    base::config::Protocol::Http,
};

const INFER: &str = "POST /v2/models/m/infer";
const BODY: &str = r#"{"inputs":[]}"#;

#[tokio::test(start_paused = true)]
async fn a_request_is_passed_on_with_its_version_and_without_this_hops_headers() {
    let server = Server::new([]);
    let rig = Rig::start(&[&server], "").await;
    let (status, response) =
        rig.http(Http, &[INFER, "Job: 7", "Keep-Alive: 5", "Authorization: Bearer x"], BODY).await;
    assert!(
        status == 200 && response.ends_with(BODY) && response.contains("Server-Timing: queue;dur=")
    );
    let seen = &server.state().http_requests[0];
    assert_eq!(seen.uri(), "/v2/models/m/versions/1/infer");
    assert_eq!(seen.headers().keys().collect::<Vec<_>>(), ["job"]);
}

#[tokio::test(start_paused = true)]
async fn a_servers_fault_is_retried_and_its_refusal_relayed() {
    let script = [Status::new(Code::INTERNAL, "CUDA error"), Status::invalid("bad shape")];
    let both = Server::new(script.map(Act::Fail));
    let (status, response) = Rig::start(&[&both, &both], "").await.http(Http, &[INFER], BODY).await;
    assert!(status == 400 && response.ends_with(r#"{"error":"bad shape"}"#), "{response}");
}

#[tokio::test(start_paused = true)]
async fn routes_answer_as_tritons_do() {
    let rig = Rig::start(&[&Server::new([])], "").await;
    for (line, expected, words) in [
        ("GET /v2/health/ready", 200, ""),
        ("GET /v2/models/m/versions/1/ready", 200, ""),
        ("GET /v2/models/m/versions/2/ready", 400, "Model version not ready"),
        ("GET /v2/models/m/versions/two", 404, "Not Found"),
        ("GET /v2/models/x", 404, "Request for unknown model: 'x' is not found"),
        ("GET /v2/models/m/infer", 405, "Method Not Allowed"),
        ("POST /v2/repository/index", 200, r#"[{"name":"m","version":"1","state":"READY"}]"#),
        ("POST /v2/repository/models/m/load", 503, "`models = true` under [control]"),
        ("POST /v2/systemsharedmemory/region/r/register", 501, "shared memory does not work"),
        ("GET /elsewhere", 404, "Not Found"),
    ] {
        let (status, response) = rig.http(Http, &[line], "").await;
        assert!(status == expected && response.contains(words), "{line}: {response}");
    }
}

#[tokio::test(start_paused = true)]
async fn input_past_a_limit_is_refused_before_any_server_sees_it() {
    let server = Server::new([]);
    let rig = Rig::start(&[&server], "[limits]\nmessage_size = '1KiB'\njson_depth = 3").await;
    let filler = |length| format!("Filler: {}", "x".repeat(length));
    for (header, body, expected, words) in [
        ("Job: 7", " ".repeat(1025), 400, "limits.message_size"),
        ("Job: 7", r#"{"a":[[[[]]]]}"#.into(), 400, "limits.json_depth"),
        ("Inference-Header-Content-Length: 99", BODY.into(), 400, "should be in range (0, 13)"),
        ("Content-Encoding: br", BODY.into(), 501, "Unsupported compression type"),
        (&filler(66_000), BODY.into(), 431, ""),
    ] {
        let (status, response) = rig.http(Http, &[INFER, header], &body).await;
        assert!(status == expected && response.contains(words), "{response}");
    }
    assert_eq!(server.attempts(), 0);
    assert_eq!(rig.http(Http, &[INFER, &filler(60_000)], BODY).await.0, 200);
}

#[tokio::test(start_paused = true)]
async fn headers_that_never_end_close_the_connection() {
    let rig = Rig::start(&[&Server::new([])], "[limits]\nslow_peer = '7s'").await;
    let (mut stream, began) = (rig.connect(Http), Instant::now());
    stream.write_all(b"GET /v2 HTTP/1.1\r\nHost").await.unwrap();
    assert_eq!((stream.read(&mut [0]).await.unwrap(), began.elapsed().as_secs()), (0, 7));
}

#[tokio::test(start_paused = true)]
async fn a_stranger_is_asked_for_a_token() {
    let rig = Rig::start(&[&Server::new([])], "[tenants.ada]\ntokens = ['secret']").await;
    let (status, response) = rig.http(Http, &[INFER], BODY).await;
    assert!(status == 401 && response.contains("Www-Authenticate: Bearer"), "{response}");
    assert_eq!(rig.http(Http, &[INFER, "Authorization: Bearer secret"], BODY).await.0, 200);
}
