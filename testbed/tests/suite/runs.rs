//! Whole runs against emulated servers.

use std::time::Duration;

use testbed::checked::{Client, connect_grpc, echo_request};
use testbed::gateway::{Gateway, eventually};
use tidegate_emulator::{Emulator, Fault, Options, Profile};

use crate::program;

#[test]
fn the_demo_shows_the_pools_the_sites_and_a_contained_flood() {
    let output =
        std::process::Command::new(program()).args(["demo", "--seconds", "1"]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{text}{}", String::from_utf8_lossy(&output.stderr));
    for expected in [
        "(emulated)",
        " t4: ",
        " v100: ",
        "\n  cloud ",
        "\n  laboratory ",
        "\n  university ",
        "####",
        "The relay carried",
    ] {
        assert!(text.contains(expected), "{text}");
    }
    let share = |title: &str| {
        let figures = text.split(title).nth(1).unwrap().split_whitespace().take(2);
        let rates: Vec<f64> = figures.map(|figure| figure.parse().unwrap()).collect();
        rates[1] / (rates[0] + rates[1])
    };
    assert!(share("as two tenants") > 2.0 * share("first served"), "{text}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_short_chaos_run_loses_nothing() {
    let outcome = testbed::chaos::run(program(), 60_000, 1).await.unwrap();
    outcome.check_exact().unwrap();
    assert!(outcome.served == 60_000 && !outcome.faults.is_empty(), "{outcome}");
}

#[tokio::test]
async fn the_trace_says_why_a_request_waited_and_affinity_is_followed() {
    let mut servers = [(); 2].map(|()| Emulator::start(Options::new(Profile::T4, 1)).unwrap());
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.jsonl");
    let settings = format!(
        "trace.file = {trace:?}\nmodels.echo = {{ prefer = [\"home\"], migrate_after = \"1ms\" }}"
    );
    let gateway =
        Gateway::start(program(), &[("away", &servers[..1]), ("home", &servers[1..])], &settings)
            .await
            .unwrap();
    let grpc = connect_grpc(gateway.grpc).await.unwrap();
    let reply = grpc.clone().model_infer(echo_request(0, 4)).await.unwrap();
    assert!(
        reply
            .metadata()
            .get("server-timing")
            .unwrap()
            .to_str()
            .unwrap()
            .ends_with("pool;desc=\"home\"")
    );

    servers[1].set_fault(Some(Fault::HungGpu)).unwrap();
    let calls = (1..200)
        .map(async |number| Client::Unary(grpc.clone()).check(echo_request(number, 4)).await);
    futures_util::future::try_join_all(calls).await.unwrap();
    assert!(gateway.metric("tidegate_migrations_total").await.unwrap() > 0.0);

    eventually("the trace", async || {
        Ok(std::fs::read_to_string(&trace)?.matches('\n').count() == 200)
    })
    .await
    .unwrap();
    let lines: Vec<serde_json::Value> = std::fs::read_to_string(&trace)
        .unwrap()
        .lines()
        .map(|line| line.parse().unwrap())
        .collect();
    let first = &lines[0];
    assert_eq!(
        (&first["format_version"], &first["tries"], &first["rows"]),
        (&1.into(), &1.into(), &1.into())
    );
    assert_eq!(first["server"], servers[1].addresses()[1].to_string());
    assert!(
        first["arrival"].as_f64() <= first["dispatch"].as_f64()
            && first["dispatch"].as_f64() < first["finish"].as_f64()
    );
    assert!(first["waited_for"].is_null());
    assert!(
        lines.iter().any(|line| line["pool"] == "away" && line["waited_for"] == "preferred_pool")
    );
}

#[tokio::test]
async fn a_request_waits_for_a_lost_server_which_never_sees_its_deadline() {
    let mut servers = [Emulator::start(Options::new(Profile::Instant, 1)).unwrap()];
    let gateway = Gateway::start(program(), &[("p", &servers)], "").await.unwrap();
    servers[0].set_fault(Some(Fault::Crashed)).unwrap();
    let (mut grpc, mut request) =
        (connect_grpc(gateway.grpc).await.unwrap(), tonic::Request::new(echo_request(0, 1)));
    request.set_timeout(Duration::from_secs(300));
    let restart = async {
        eventually("the request to wait", async || {
            Ok(gateway.metric("tidegate_queue_length").await? == 1.0)
        })
        .await
        .unwrap();
        servers[0].set_fault(None).unwrap();
    };
    let (reply, ()) = tokio::join!(grpc.model_infer(request), restart);
    assert_eq!(reply.unwrap().metadata().get("emulator-received-timeout"), None);
}
