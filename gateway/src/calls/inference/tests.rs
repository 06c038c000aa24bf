use tidegate_protos::{
    Code, Status,
    inference::{
        InferParameter, ModelConfig, ModelDynamicBatching, ModelInferRequest, ModelQueuePolicy,
        infer_parameter::ParameterChoice, model_config::SchedulingChoice,
    },
};
use tokio::time::{Instant, sleep, timeout};

use crate::app::rig::{Act, Rig, SECOND, Server, infer, model, request};

const ONCE: &str = "[models.m]\nretry_executed = false";

/// A request's end, and its attempts. The two servers share a script, since either may come first.
async fn outcome(script: &[Act], settings: &str) -> (Result<(), Status>, usize) {
    let both = Server::new(script.iter().cloned());
    let rig = Rig::start(&[&both, &both], settings).await;
    (rig.infer("m").await.map(drop), both.attempts())
}

fn fail(code: Code, message: &str) -> Act {
    Act::Fail(Status::new(code, message))
}

#[tokio::test(start_paused = true)]
async fn a_servers_fault_is_hidden_and_a_requests_own_is_not() {
    let (fault, mistake) =
        (fail(Code::INTERNAL, "CUDA error"), fail(Code::INVALID_ARGUMENT, "bad shape"));
    assert_eq!(outcome(std::slice::from_ref(&fault), "").await, (Ok(()), 2));
    assert_eq!(outcome(&[Act::Break], "").await, (Ok(()), 2));
    assert_eq!(outcome(&[mistake], "").await, (Err(Status::invalid("bad shape")), 1));
    let twice = outcome(&[fault.clone(), fault], "").await;
    assert_eq!(twice, (Err(Status::new(Code::INTERNAL, "CUDA error")), 2));
}

#[tokio::test(start_paused = true)]
async fn what_may_have_run_is_repeated_only_if_the_model_allows_it() {
    let (result, attempts) = outcome(&[Act::Break], ONCE).await;
    assert!(result.unwrap_err().message.contains("may have run") && attempts == 1);
    let full = fail(Code::UNAVAILABLE, "Exceeds maximum queue size");
    assert_eq!(outcome(&[full], ONCE).await, (Ok(()), 2));
    let part_is_full = [fail(Code::UNAVAILABLE, "in ensemble 'm', Exceeds maximum queue size")];
    assert_eq!(outcome(&part_is_full, "").await, (Ok(()), 2));
    assert_eq!(outcome(&part_is_full, ONCE).await.1, 1);
}

#[tokio::test(start_paused = true)]
async fn tries_are_bounded() {
    let (result, attempts) = outcome(&[const { Act::Break }; 9], "[scheduling]\ntries = 3").await;
    assert_eq!((result.unwrap_err().code, attempts), (Code::UNAVAILABLE, 3));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_kills_two_servers_gets_no_third() {
    let servers = [(); 3].map(|()| Server::new([Act::Crash]));
    let rig = Rig::start(&servers.each_ref(), "").await;
    assert!(rig.infer("m").await.unwrap_err().message.contains("seems to crash servers"));
    assert_eq!(servers.iter().map(Server::attempts).sum::<usize>(), 2);
}

#[tokio::test(start_paused = true)]
async fn work_that_hangs_is_copied_to_another_server() {
    let both = Server::new([Act::Serve(SECOND / 100), Act::Hang]);
    let rig = Rig::start(&[&both, &both], "").await;
    for _ in 0..2 {
        rig.infer("m").await.unwrap();
    }
    assert_eq!((both.attempts(), rig.metric("tidegate_rescues_total").await), (3, 1.0));
    assert_eq!(rig.metric("tidegate_backend_in_flight").await, 0.0);
}

#[tokio::test(start_paused = true)]
async fn a_request_waits_for_a_server_that_comes_back() {
    let server = Server::new([Act::Crash]);
    let rig = Rig::start(&[&server], "").await;
    let restart = async {
        sleep(10 * SECOND).await;
        server.state().is_down = false;
    };
    assert!(tokio::join!(rig.infer("m"), restart).0.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_deadline_ends_the_call_on_time_and_never_reaches_the_server() {
    let server = Server::new([Act::Serve(SECOND)]);
    let rig = Rig::start(&[&server], "").await;
    let (channel, began) = (rig.grpc().await, Instant::now());
    let answer = infer(&channel, &request("m", ""), &[("grpc-timeout", "5m")]).await;
    assert_eq!(
        (answer.unwrap_err().code, began.elapsed().as_millis()),
        (Code::DEADLINE_EXCEEDED, 5)
    );
    assert!(!server.state().grpc_requests[0].0.contains_key("grpc-timeout"));

    assert_eq!(rig.metric("tidegate_backend_in_flight").await, 1.0);
    sleep(SECOND).await;
    assert_eq!(rig.metric("tidegate_backend_in_flight").await, 0.0);
    assert_eq!(server.state().served, 1);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_leaves_frees_its_place_in_the_queue_and_not_on_the_server() {
    let server = Server::new([Act::Serve(SECOND)]);
    let rig = Rig::start(&[&server], "window = 1").await;
    let impatient = || timeout(SECOND / 2, rig.infer("m"));
    assert!(matches!(tokio::join!(impatient(), impatient()), (Err(_), Err(_))));
    sleep(SECOND).await;
    assert_eq!((server.attempts(), rig.metric("tidegate_queue_length").await), (1, 0.0));
    assert_eq!(server.state().served, 1);
}

#[tokio::test(start_paused = true)]
async fn the_timeout_parameter_holds_only_where_the_model_says_so() {
    for (allow_timeout_override, expected) in
        [(false, Ok(())), (true, Err(Status::unavailable("Request timeout expired")))]
    {
        let policy = ModelQueuePolicy {
            allow_timeout_override,
            default_timeout_microseconds: 1 << 30,
            ..Default::default()
        };
        let batching =
            ModelDynamicBatching { default_queue_policy: Some(policy), ..Default::default() };
        let config = ModelConfig {
            scheduling_choice: Some(SchedulingChoice::DynamicBatching(batching)),
            ..model("m")
        };
        let server = Server::with(vec![(config, "1")], [Act::Serve(SECOND)]);
        let rig = Rig::start(&[&server], "window = 1").await;
        let sixty = InferParameter { parameter_choice: Some(ParameterChoice::Int64Param(60)) };
        let hurried = ModelInferRequest {
            parameters: [("timeout".into(), sixty)].into(),
            ..request("m", "")
        };
        let channel = rig.grpc().await;
        let behind = async {
            sleep(SECOND / 2).await;
            infer(&channel, &hurried, &[]).await.map(drop)
        };
        assert_eq!(tokio::join!(rig.infer("m"), behind).1, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn every_request_is_billed_once_to_its_tenant() {
    let server = Server::new([Act::Break]);
    let rig = Rig::start(&[&server], "[tenants.ada]\ntokens = ['ada-token']").await;
    let channel = rig.grpc().await;
    for model in ["m", "m", "unknown"] {
        let _ =
            infer(&channel, &request(model, ""), &[("authorization", "Bearer ada-token")]).await;
    }
    let rows = rig.parts.recorder.ledger.rows();
    let billed: Vec<_> =
        rows.iter().map(|row| (&*row.tenant, &*row.model, row.usage.requests)).collect();
    assert_eq!(billed, [("ada", "", 1), ("ada", "m", 2)]);
}
