//! Short lines on small pools, in simulated time.

use testbed::sim::{Arrivals::*, Clients, Model, Scenario, latency_ms, run};
use tidegate_scheduler::{Affinity, Policy, Pools, TenantSpec};

use crate::scheduling::{assert_all, scenario};

fn unbatched(ms: f64) -> Model {
    Model { delay_ms: None, ..Model::batched(ms - 2.0, 2.0, 8) }
}

fn add_tenant(scenario: &mut Scenario, clients: Clients) {
    scenario.clients.push(Clients { tenant: Some(scenario.tenants.len()), ..clients });
    scenario.tenants.push(TenantSpec::default());
}

#[test]
fn a_mixed_pool_has_a_shorter_tail_than_windows_tuned_by_hand() {
    let cases = [
        (Model::batched(2.0, 2.0, 64), vec![1.0, 2.0, 4.0], 154.0, 31),
        (Model::batched(8.0, 1.0, 64), vec![1.0, 1.0, 2.5], 125.0, 40),
        (Model::batched(30.0, 0.5, 64), vec![1.0, 2.0, 4.0], 230.0, 16),
    ];
    for (model, speeds, rate, rows) in cases {
        let mut scenario = scenario(model, &speeds, Clients::new(Poisson(rate), 1..=rows), 200.0);
        scenario.servers.iter_mut().for_each(|server| server.overhead_ms = 1.5);
        let tails = |scenario: &Scenario| {
            let outcome = run(scenario);
            [99.0, 99.9].map(|percentile| outcome.latency_ms(percentile, 2.0))
        };
        let ours = tails(&scenario);
        scenario.settings.policy = Policy::LeastRequest;
        for scale in [0.25, 0.5, 1.0] {
            for server in &mut scenario.servers {
                server.fixed_window = Some((scale * server.speed * f64::from(rows)) as u32);
            }
            let tuned = tails(&scenario);
            println!("{speeds:?}: {ours:.1?} against {tuned:.1?}");
            assert!(ours[0] < 0.9 * tuned[0], "p99 of {speeds:?}");
            assert!(ours[1] < 1.05 * tuned[1], "p99.9 of {speeds:?}");
        }
    }
}

#[test]
fn a_few_jobs_without_pauses_get_full_batches() {
    let clients = Clients::new(Closed(20, 0.0), 1..=1);
    let mut scenario = scenario(Model::batched(4.0, 10.0, 256), &[1.0, 4.0], clients, 20.0);
    scenario.servers.iter_mut().for_each(|server| server.overhead_ms = 1.5);
    let ours = run(&scenario).rows_per_second(4.0..20.0);
    scenario.settings.policy = Policy::LeastRequest;
    let at_once = run(&scenario).rows_per_second(4.0..20.0);
    assert_all("over sending at once", vec![(String::new(), ours / at_once)], |it| it > 0.97);
}

#[test]
fn a_request_that_waits_for_its_moment_does_not_lose_it_to_another_queue() {
    let affinity = Affinity { allowed: Pools(1), ..Affinity::ANY };
    let confined = Clients { affinity, ..Clients::new(Poisson(5.0), 1..=1) };
    let mut scenario = scenario(unbatched(50.0), &[1.0; 3], confined, 20.0);
    scenario.servers[2].pool = 1;
    let affinity = Affinity { preferred: Pools(1), ..Affinity::ANY };
    let busy = Clients { from: 5.0, affinity, ..Clients::new(Closed(8, 0.0), 1..=1) };
    add_tenant(&mut scenario, busy);
    let records = run(&scenario).records;
    let slowest = latency_ms(records.iter().filter(|record| record.clients == 0), 100.0);
    assert!(slowest < 500.0, "{slowest} ms");
}

#[test]
fn a_slow_server_helps_with_a_burst_that_outlasts_it() {
    for (tenants, each, slow) in [(14, 1, 0.2), (1, 16, 0.085)] {
        let light = Clients::new(Poisson(10.0), 1..=1);
        let mut scenario = scenario(unbatched(10.0), &[1.0, slow], light, 9.0);
        scenario.servers.iter_mut().for_each(|server| server.overhead_ms = 1.5);
        scenario.clients.push(Clients::new(Burst(60), 1..=1));
        for _ in 0..tenants {
            add_tenant(&mut scenario, Clients { from: 8.0, ..Clients::new(Burst(each), 1..=1) });
        }
        assert!(run(&scenario).share(1, 8.0..8.3) > 0.0, "{tenants} tenants");
    }
}
