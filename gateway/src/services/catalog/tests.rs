use tidegate_protos::{
    Code,
    inference::{ModelConfig, ModelInput},
};
use tokio::time::sleep;

use super::{Catalog, View};
use crate::app::rig::{Act, Rig, SECOND, Server, model, pool};

fn catalog(rig: &Rig) -> std::sync::Arc<Catalog> {
    rig.fronts.api.control.catalog.load_full()
}

fn view(rig: &Rig, tenant: usize) -> View {
    let rules = rig.parts.config.load().tenants[tenant].clone();
    View { catalog: catalog(rig), pools: rules.pools, rules }
}

/// The version that a request gets, or else its error.
fn resolve(view: &View, name: &str, version: &str) -> String {
    view.resolve(name, version)
        .map_or_else(|status| status.message, |model| model.version.to_string())
}

#[tokio::test(start_paused = true)]
async fn a_request_gets_the_highest_version_within_its_tenants_reach() {
    let old = Server::with(vec![(model("m"), "9"), (model("private"), "1")], []);
    let new = Server::with(vec![(model("m"), "10")], []);
    let rest = "[pools.new]\nbackends = ['1.example.org:8001']\n[tenants.all]\n[tenants.few]\npools = ['main']\nmodels = ['m']";
    let rig = Rig::with_config(&[&old, &new], &(pool([0]) + rest)).await;
    let (all, few) = (view(&rig, 0), view(&rig, 1));
    assert_eq!(
        [resolve(&all, "m", ""), resolve(&all, "m", "09"), resolve(&few, "m", "")],
        ["10", "9", "9"]
    );
    assert_eq!(resolve(&few, "m", "10"), "Request for unknown model: 'm' version 10 is not found");
    assert_eq!(resolve(&few, "private", ""), "Request for unknown model: 'private' is not found");
    assert!(resolve(&all, "m", "x").contains("version should be an integral value"));
}

#[tokio::test(start_paused = true)]
async fn a_server_with_another_signature_is_left_out_for_that_model() {
    let input = vec![ModelInput { name: "other".into(), ..Default::default() }];
    let (usual, odd) =
        (Server::new([]), Server::with(vec![(ModelConfig { input, ..model("m") }, "1")], []));
    let catalog = catalog(&Rig::start(&[&odd, &usual, &usual], "").await);
    let holders =
        catalog.versions().flat_map(|model| &model.holders).map(|holder| &holder.backend.name);
    assert_eq!(holders.collect::<Vec<_>>(), ["1.example.org:8001", "2.example.org:8001"]);
    assert_eq!(catalog.conflicts[0].1.name, "0.example.org:8001");
}

#[tokio::test(start_paused = true)]
async fn a_lost_servers_models_are_held_and_then_given_up() {
    let server = Server::new([]);
    let rig = Rig::start(&[&server], "[scheduling]\nhold = '10s'").await;
    server.state().is_down = true;
    sleep(9 * SECOND).await;
    assert_eq!(resolve(&view(&rig, 0), "m", ""), "1");
    sleep(3 * SECOND).await;
    assert_eq!(
        view(&rig, 0).resolve("m", "").err().map(|status| status.code),
        Some(Code::UNAVAILABLE)
    );
    server.state().is_down = false;
    sleep(2 * SECOND).await;
    assert!(rig.infer("m").await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_model_is_listed_while_it_is_served_whatever_the_index_says() {
    let server = Server::new([]);
    let rig = Rig::start(&[&server], "").await;
    server.state().models.push((model("uploaded"), "1"));
    server.state().unlisted = vec!["m", "uploaded"];
    let names = || catalog(&rig).versions().map(|model| model.name.clone()).collect::<Vec<_>>();
    sleep(10 * SECOND).await;
    assert_eq!(names(), ["m", "uploaded"]);
    server.state().models.remove(0);
    sleep(SECOND).await;
    assert_eq!(names(), ["uploaded"]);
}

#[tokio::test(start_paused = true)]
async fn a_busy_server_keeps_its_work() {
    let server = Server::new([Act::Serve(100 * SECOND)]);
    let rig = Rig::start(&[&server], "[models.m]\nretry_executed = false").await;
    server.state().is_busy = true;
    assert!(rig.infer("m").await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_server_that_leaves_finishes_its_work_and_counts_once_when_it_returns() {
    let (first, second) = (Server::new([Act::Serve(10 * SECOND)]), Server::new([]));
    let rig = Rig::with_config(&[&first, &second], &pool([0])).await;
    let replace = async {
        sleep(SECOND).await;
        rig.reload(&pool([1])).await;
        assert_eq!(catalog(&rig).leaving.len(), 1);
    };
    assert!(tokio::join!(rig.infer("m"), replace).0.is_ok());
    for (servers, expected) in [(vec![1], 0), (vec![0, 1], 1), (vec![1], 1), (vec![0, 1], 1)] {
        rig.reload(&pool(servers)).await;
        sleep(SECOND).await;
        let (view, totals) = (view(&rig, 0), &rig.fronts.api.control.totals);
        let counted = totals.fresh(&view.versions().collect::<Vec<_>>(), view.pools, false).await;
        assert!(view.catalog.leaving.is_empty());
        assert_eq!(counted[0].inference_count, expected);
    }
}
