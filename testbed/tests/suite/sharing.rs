//! How tenants share GPUs, in simulated time, by the modelled servers' own record of each batch.

use testbed::sim::{Arrivals::*, Change, Clients, End, Model, Outcome, Scenario, Server, run};
use tidegate_scheduler::{Affinity, Pools, TenantSpec};

use crate::scheduling::assert_all;

const STEADY: std::ops::Range<f64> = 2.0..12.0;
const PLAIN: TenantSpec =
    TenantSpec { weight: 1.0, guarantee: 0.0, cap: None, opportunistic: false };

fn weighted(weight: f64) -> TenantSpec {
    TenantSpec { weight, ..PLAIN }
}

/// Each tenant has one group of clients: so many in flight, of so many rows.
fn scenario(speeds: &[f64], tenants: &[(TenantSpec, u32, u32)]) -> Scenario {
    let clients = tenants.iter().enumerate().map(|(tenant, &(_, count, rows))| Clients {
        tenant: Some(tenant),
        ..Clients::new(Closed(count, 0.0), rows..=rows)
    });
    Scenario {
        models: vec![Model::batched(2.0, 2.0, 64)],
        servers: speeds.iter().copied().map(Server::new).collect(),
        tenants: tenants.iter().map(|tenant| tenant.0).collect(),
        clients: clients.collect(),
        seconds: STEADY.end,
        ..Scenario::default()
    }
}

fn gpus<const N: usize>(outcome: &Outcome) -> [f64; N] {
    std::array::from_fn(|clients| outcome.gpus(clients, STEADY))
}

#[track_caller]
fn assert_gpus<const N: usize>(scenario: &Scenario, due: [f64; N]) {
    let used = gpus::<N>(&run(scenario));
    let tolerance = 0.03 * due.iter().sum::<f64>();
    assert!(
        used.iter().zip(due).all(|(used, due)| (used - due).abs() < tolerance),
        "{used:.3?}, not {due:?}"
    );
}

#[test]
fn a_light_tenant_gets_half_beside_a_flood_at_no_cost_in_throughput() {
    let mut flood = scenario(&[2.0, 2.0], &[(PLAIN, 128, 16), (PLAIN, 8, 16)]);
    assert_gpus(&flood, [1.0, 1.0]);
    let with_tenants = run(&flood).rows_per_second(STEADY);
    flood.clients = vec![Clients::new(Closed(136, 0.0), 16..=16)];
    assert!(with_tenants > 0.98 * run(&flood).rows_per_second(STEADY));
}

#[test]
fn shares_follow_weights_whatever_the_sizes_and_servers() {
    let (batched, near) = (Model::batched(2.0, 2.0, 64), Server::new(1.0));
    let cases = [
        ("batched", batched, near),
        (
            "unbatched, with a large overhead",
            Model { delay_ms: None, ..Model::batched(20.0, 1.0, 64) },
            near,
        ),
        ("no statistics", batched, Server { has_statistics: false, ..near }),
        ("no config", batched, Server { has_config: false, ..near }),
        ("far, two GPUs", batched, Server { round_trip_ms: 50.0, gpus: 2, ..near }),
    ];
    let mut figures = Vec::new();
    for (name, model, server) in cases {
        for (large, small) in [(1.0, 1.0), (3.0, 1.0), (1.0, 3.0)] {
            let mut scenario =
                scenario(&[], &[(weighted(large), 200, 16), (weighted(small), 1000, 1)]);
            scenario.models = vec![model];
            scenario.servers = [1.0, 3.0].map(|speed| Server { speed, ..server }).into();
            // Shares count work, so time on the fast server counts for more.
            let mut work = [0.0; 2];
            for record in run(&scenario).served(STEADY) {
                let End::Served { server } = record.end else { continue };
                work[record.clients] += record.gpu_seconds * scenario.servers[server].speed;
            }
            let [first, second] = work;
            figures.push((
                format!("{name}, {large}:{small}"),
                first / (first + second) - large / (large + small),
            ));
        }
    }
    assert_all("share beyond its due", figures, |error| error.abs() < 0.03);
}

#[test]
fn a_light_tenant_nears_its_share_where_batches_could_be_huge() {
    let mut flood = scenario(&[1.0, 1.0], &[(PLAIN, 128, 16), (PLAIN, 8, 16)]);
    flood.models = vec![Model::batched(1.5, 0.45, 500)];
    let [heavy, light] = gpus(&run(&flood));
    assert!(light > 0.35 * (light + heavy), "{light} and {heavy}");
}

#[test]
fn small_requests_fill_their_batches_beside_ones_that_take_a_whole_batch() {
    let mut mixed = scenario(&[2.0, 2.0], &[(PLAIN, 256, 2), (PLAIN, 16, 32)]);
    mixed.models = vec![Model::batched(12.0, 0.5, 32)];
    assert_gpus(&mixed, [1.0, 1.0]);
    let of_capacity = run(&mixed).rows_per_second(STEADY) / (2.0 * 32.0 / 0.014);
    assert!(of_capacity > 0.95, "{of_capacity}");
}

#[test]
fn a_single_request_does_not_queue_behind_a_flood() {
    let outcome = run(&scenario(&[2.0, 2.0], &[(PLAIN, 128, 16), (PLAIN, 1, 16)]));
    let mut latencies: Vec<_> =
        outcome.served(STEADY).filter(|r| r.clients == 1).map(|r| r.ended - r.arrived).collect();
    latencies.sort_by(f64::total_cmp);
    let times_idle = latencies[latencies.len() * 99 / 100] / 0.0174;
    assert!(times_idle < 6.0, "{times_idle}");
}

#[test]
fn caps_hold_on_unequal_servers_and_fail_nothing() {
    let mut figures = Vec::new();
    for cap in [0.25, 0.5, 1.5] {
        for (rows, rival, has_statistics) in
            [(16, 0, true), (1, 0, true), (16, 64, true), (4, 0, false)]
        {
            let capped = TenantSpec { cap: Some(cap), weight: 4.0, ..PLAIN };
            let mut scenario =
                scenario(&[1.0, 2.0, 4.0], &[(capped, 512 / rows, rows), (PLAIN, rival, 16)]);
            scenario.servers.iter_mut().for_each(|server| server.has_statistics = has_statistics);
            let outcome = run(&scenario);
            assert_eq!(outcome.served(0.0..f64::MAX).count(), outcome.records.len());
            figures.push((
                format!("{cap}, {rows} rows, {rival} rivals, {has_statistics}"),
                outcome.gpus(0, STEADY) / cap - 1.0,
            ));
        }
    }
    assert_all("error", figures, |error| error.abs() < 0.05);
}

#[test]
fn a_cap_holds_before_any_speed_is_known() {
    let outcome =
        run(&scenario(&[1.0, 2.0, 4.0], &[(TenantSpec { cap: Some(0.25), ..PLAIN }, 64, 16)]));
    assert!(outcome.gpus(0, 0.0..0.5) < 0.45, "{}", outcome.gpus(0, 0.0..0.5));
}

#[test]
fn an_exempt_pool_adds_to_a_cap() {
    let mut scenario = scenario(&[1.0, 1.0], &[(TenantSpec { cap: Some(0.25), ..PLAIN }, 64, 16)]);
    (scenario.servers[1].pool, scenario.settings.exempt) = (1, Pools(0b10));
    assert_gpus(&scenario, [1.25]);
}

#[test]
fn guarantees_beat_weights_and_shrink_in_proportion() {
    let guaranteed = |guarantee| (TenantSpec { guarantee, ..PLAIN }, 64, 16);
    let heavy = (weighted(100.0), 64, 16);
    assert_gpus(&scenario(&[1.0, 1.0], &[guaranteed(1.5), heavy]), [1.5, 0.5]);
    assert_gpus(&scenario(&[1.0, 1.0], &[guaranteed(0.2), (PLAIN, 64, 16)]), [1.0, 1.0]);
    assert_gpus(
        &scenario(&[1.0, 1.0], &[guaranteed(3.0), guaranteed(1.0), heavy]),
        [1.5, 0.5, 0.0],
    );
}

#[test]
fn an_opportunist_gets_only_what_nobody_wants() {
    let opportunist = (TenantSpec { opportunistic: true, weight: 100.0, ..PLAIN }, 128, 16);
    assert_gpus(&scenario(&[1.0, 1.0], &[opportunist, (PLAIN, 8, 16)]), [0.0, 2.0]);
    assert_gpus(&scenario(&[1.0, 1.0], &[opportunist]), [2.0]);
    assert_gpus(
        &scenario(&[1.0, 1.0], &[opportunist, (TenantSpec { cap: Some(0.5), ..PLAIN }, 64, 16)]),
        [1.5, 0.5],
    );
}

#[test]
fn a_returning_tenant_has_its_share_within_a_second_and_has_saved_nothing() {
    let mut scenario = scenario(&[2.0, 2.0], &[(PLAIN, 128, 16), (PLAIN, 128, 16)]);
    scenario.clients[1].from = 8.0;
    let outcome = run(&scenario);
    let shares =
        [8.25..9.0, 9.0..12.0].map(|during| (format!("{during:?}"), outcome.gpus(1, during)));
    assert_all("GPUs", shares.into(), |gpus| (gpus - 1.0).abs() < 0.1);
}

#[test]
fn sources_within_a_tenant_share_equally_even_as_requests_time_out() {
    let mut scenario = scenario(&[2.0, 2.0], &[(PLAIN, 400, 16), (PLAIN, 200, 2)]);
    scenario.clients[1].tenant = Some(0);
    assert_gpus(&scenario, [1.0, 1.0]);
    (scenario.clients[0].arrivals, scenario.clients[0].deadline_ms) =
        (Poisson(1000.0), Some(1000.0));
    let [flood, other] = gpus(&run(&scenario));
    assert!(flood > 0.8 && other > 0.8, "{flood} and {other}");
}

#[test]
fn flooding_several_models_gains_nothing() {
    let mut scenario = scenario(&[2.0, 2.0], &[(PLAIN, 64, 16), (PLAIN, 64, 16)]);
    scenario.models = vec![scenario.models[0]; 4];
    scenario.clients[1].model = 1;
    scenario.clients.extend([2, 3].map(|model| Clients { model, ..scenario.clients[1].clone() }));
    let [one_model, a, b, c] = gpus(&run(&scenario));
    assert!(
        (one_model - 1.0).abs() < 0.08 && one_model + a + b + c > 1.95,
        "{one_model}, {a}, {b}, {c}"
    );
    assert!(a.min(b).min(c) > 0.1, "{a}, {b}, {c}");
}

#[test]
fn a_confined_tenant_gets_its_share_and_a_lost_pool_leaves_no_debt() {
    let mut scenario = scenario(&[1.0; 4], &[(PLAIN, 128, 16), (PLAIN, 128, 16)]);
    scenario.servers[0].pool = 1;
    scenario.clients[1].affinity = Affinity { allowed: Pools(0b10), ..Affinity::ANY };
    assert_gpus(&scenario, [3.0, 1.0]);
    scenario.changes = (1..4).map(|server| (20.0, server, Change::Crash)).collect();
    scenario.seconds = 40.0;
    let outcome = run(&scenario);
    assert!((outcome.gpus(0, 26.0..36.0) - 0.5).abs() < 0.1, "{}", outcome.gpus(0, 26.0..36.0));
}

#[test]
fn a_thousand_tenants_on_twenty_gpus_reach_a_jain_index_of_99_percent() {
    let tenants: Vec<_> = (0..1000).map(|index| (PLAIN, 2 + index % 7, 1 + index % 16)).collect();
    let speeds: Vec<_> = (0..20).map(|index| [1.0, 2.0][index % 2]).collect();
    let outcome = run(&Scenario { seconds: 65.0, ..scenario(&speeds, &tenants) });
    let mut used = [0.0; 1000];
    outcome.served(5.0..65.0).for_each(|record| used[record.clients] += record.gpu_seconds);
    let jain =
        used.iter().sum::<f64>().powi(2) / (1000.0 * used.iter().map(|x| x * x).sum::<f64>());
    println!("Jain index {jain:.4}");
    assert!(jain >= 0.99, "{jain}");
    assert!(outcome.records.iter().all(|record| matches!(record.end, End::Served { .. })));
}
