//! Pools as sites set them up, in simulated time: several models, instances and GPUs to a server.

use testbed::sim::{
    Arrivals::*, Clients, End, Model, Outcome, Record, Scenario, Server, latency_ms, run,
};
use tidegate_scheduler::{Affinity, Policy, Pools, TenantSpec};

use crate::scheduling::{assert_all, scenario};

/// What real Triton adds to each batch of a Python model.
const OVERHEAD_MS: f64 = 1.3;
const STEADY: std::ops::Range<f64> = 2.0..12.0;

fn servers(speeds: &[f64], gpus: u32) -> Vec<Server> {
    speeds
        .iter()
        .map(|&speed| Server { gpus, overhead_ms: OVERHEAD_MS, ..Server::new(speed) })
        .collect()
}

/// Each with its load, and Poisson arrivals that are split evenly over the models.
fn site_pools() -> [(&'static str, Scenario); 3] {
    let three = vec![
        Model::batched(4.0, 2.0, 64),
        Model { delay_ms: Some(2.0), preferred: &[16, 32], ..Model::batched(6.0, 3.0, 64) },
        Model { instances: 2, ..Model::batched(2.0, 1.0, 64) },
    ];
    let pool = |models: Vec<Model>, servers: Vec<Server>, load: f64| {
        let each = load * servers.iter().map(|it| it.speed * f64::from(it.gpus)).sum::<f64>()
            / models.len() as f64;
        let clients = models.iter().enumerate().map(|(model, costs)| Clients {
            model,
            address: Some(0),
            ..Clients::new(Poisson(each / costs.seconds(16)), 1..=31)
        });
        Scenario {
            clients: clients.collect(),
            models,
            servers,
            seconds: 120.0,
            ..Scenario::default()
        }
    };
    [
        ("unequal servers", pool(three.clone(), servers(&[1.0, 2.0, 4.0], 1), 0.7)),
        ("equal servers", pool(three, servers(&[2.0; 3], 1), 0.8)),
        ("four GPUs", pool(vec![Model::batched(8.0, 6.0, 64)], servers(&[1.0, 2.0, 2.0], 4), 0.7)),
    ]
}

fn add_tenant(scenario: &mut Scenario, spec: TenantSpec, clients: Clients) {
    scenario.clients.push(Clients { tenant: Some(scenario.tenants.len()), ..clients });
    scenario.tenants.push(spec);
}

/// GPU time, scaled by its server's speed.
fn work(scenario: &Scenario, outcome: &Outcome) -> Vec<f64> {
    let mut work = vec![0.0; scenario.clients.len()];
    for record in outcome.served(STEADY) {
        let End::Served { server } = record.end else { continue };
        work[record.clients] += record.gpu_seconds * scenario.servers[server].speed;
    }
    work
}

#[test]
fn the_tail_is_about_that_of_windows_tuned_by_hand() {
    let figures = site_pools().map(|(name, mut scenario)| {
        let ours = run(&scenario).latency_ms(99.0, 2.0);
        scenario.settings.policy = Policy::LeastRequest;
        let tuned = [1.0, 8.0, 16.0, 32.0].map(|rows| {
            for server in &mut scenario.servers {
                server.fixed_window = Some((rows * server.speed * f64::from(server.gpus)) as u32);
            }
            run(&scenario).latency_ms(99.0, 2.0)
        });
        (format!("{name} at {ours:.0} ms"), ours / tuned.into_iter().fold(f64::MAX, f64::min))
    });
    assert_all("p99 over the best window's", figures.into(), |ratio| ratio <= 1.1);
}

#[test]
fn saturated_pools_do_95_percent_of_what_their_servers_do_with_full_queues() {
    let figures = site_pools().map(|(name, mut scenario)| {
        scenario.seconds = STEADY.end;
        scenario.clients.iter_mut().for_each(|clients| clients.arrivals = Closed(240, 0.0));
        let done = |scenario: &Scenario| -> f64 {
            let row_ms = |clients: usize| scenario.models[clients].seconds(64) / 64.0;
            run(scenario)
                .served(STEADY)
                .map(|record| f64::from(record.rows) * row_ms(record.clients))
                .sum()
        };
        let ours = done(&scenario);
        scenario.settings.policy = Policy::LeastRequest;
        (name.into(), ours / done(&scenario))
    });
    assert_all("work over theirs", figures.into(), |ratio| ratio >= 0.95);
}

/// Tenants with a model each: a costly one with two instances, a cheap one, and one in between.
fn own_models(servers: Vec<Server>, specs: &[TenantSpec]) -> Scenario {
    let models = vec![
        Model { instances: 2, ..Model::batched(4.0, 3.0, 64) },
        Model::batched(2.0, 0.5, 16),
        Model { delay_ms: Some(2.0), ..Model::batched(6.0, 1.0, 32) },
    ];
    let gpus = servers[0].gpus;
    let mut scenario = Scenario { models, servers, seconds: STEADY.end, ..Scenario::default() };
    for (index, &spec) in specs.iter().enumerate() {
        let (model, callers) = (index % 3, gpus * [64, 16, 32][index % 3]);
        add_tenant(
            &mut scenario,
            spec,
            Clients { model, ..Clients::new(Closed(callers, 0.0), 16..=16) },
        );
    }
    scenario
}

fn kinds_of_server() -> [(&'static str, Vec<Server>); 7] {
    let all =
        |change: fn(Server) -> Server| servers(&[1.0; 2], 1).into_iter().map(change).collect();
    [
        ("two servers", servers(&[1.0; 2], 1)),
        ("one server", servers(&[1.0], 1)),
        ("unequal speeds", servers(&[1.0, 2.0], 1)),
        ("four GPUs", servers(&[1.0; 2], 4)),
        ("no statistics", all(|server| Server { has_statistics: false, ..server })),
        ("overstated times", all(|server| Server { overstates: 1.5, ..server })),
        ("overlapping batches", all(|server| Server { slice_ms: Some(0.5), ..server })),
    ]
}

/// Where batches run side by side, nothing shows that a model's overhead is off the GPU. For the
/// cheap model that is 13% of its time, and so this many times the usual error.
fn allowance(servers: &[Server]) -> f64 {
    if servers[0].gpus > 1 || servers[0].slice_ms.is_some() { 1.3 } else { 1.0 }
}

#[test]
fn tenants_with_their_own_models_share_by_weight_and_keep_the_gpus_busy() {
    let (mut errors, mut busy) = (Vec::new(), Vec::new());
    for (name, servers) in kinds_of_server() {
        for weights in [&[1.0, 1.0][..], &[3.0, 1.0], &[1.0, 3.0], &[1.0, 1.0, 1.0]] {
            let specs: Vec<_> = weights
                .iter()
                .map(|&weight| TenantSpec { weight, ..TenantSpec::default() })
                .collect();
            let scenario = own_models(servers.clone(), &specs);
            let outcome = run(&scenario);
            let (work, case) = (work(&scenario, &outcome), format!("{name}, {weights:?}"));
            let sum = |clients, value: fn(&Record) -> f64| {
                outcome.served(STEADY).filter(|it| it.clients == clients).map(value).sum::<f64>()
            };
            let bills: Vec<_> = (0..work.len())
                .map(|it| sum(it, |it| it.billed) / sum(it, |it| it.gpu_seconds))
                .collect();
            println!("{case}: work {work:.2?}, bills over the GPUs' record {bills:.2?}");
            let error = |index: usize| {
                work[index] / work.iter().sum::<f64>()
                    - weights[index] / weights.iter().sum::<f64>()
            };
            errors.push((
                case.clone(),
                (0..work.len()).map(|it| error(it).abs()).fold(0.0, f64::max) / allowance(&servers),
            ));
            let gpus: f64 = (0..work.len()).map(|clients| outcome.gpus(clients, STEADY)).sum();
            busy.extend((weights == [1.0; 2]).then(|| {
                (case, gpus / f64::from(scenario.servers.iter().map(|it| it.gpus).sum::<u32>()))
            }));
        }
    }
    assert_all("share beyond its due", errors, |error| error <= 0.05);
    assert_all("GPUs busy", busy, |part| part >= 0.88);
}

#[test]
fn caps_of_tenants_and_groups_hold_beside_another_model() {
    let (plain, mut figures) = (TenantSpec::default(), Vec::new());
    for (name, servers) in kinds_of_server() {
        let cap = 0.2 * f64::from(servers.iter().map(|server| server.gpus).sum::<u32>());
        let capped = TenantSpec { cap: Some(cap), ..plain };
        let error = |gpus: f64| (gpus / cap - 1.0) / allowance(&servers);
        let costly = run(&own_models(servers.clone(), &[capped, plain])).gpus(0, STEADY);
        let cheap = run(&own_models(servers.clone(), &[plain, capped])).gpus(1, STEADY);
        figures.push((format!("{name}, a tenant with short batches"), error(cheap)));
        let mut grouped = own_models(servers.clone(), &[plain; 3]);
        grouped.groups.push((capped, vec![0, 2]));
        let outcome = run(&grouped);
        figures.push((format!("{name}, a tenant"), error(costly)));
        figures.push((
            format!("{name}, a group"),
            error(outcome.gpus(0, STEADY) + outcome.gpus(2, STEADY)),
        ));
    }
    assert_all("use beyond the cap", figures, |error| error.abs() <= 0.1);
}

#[test]
fn a_hundred_users_of_one_group_do_not_outvote_another() {
    let plain = TenantSpec::default();
    for (spec, due) in [
        (plain, 0.5),
        (TenantSpec { weight: 3.0, ..plain }, 0.75),
        (TenantSpec { guarantee: 1.6, ..plain }, 0.83),
    ] {
        let mut scenario = own_models(servers(&[1.0; 2], 1), &[plain]);
        for _ in 0..100 {
            add_tenant(
                &mut scenario,
                plain,
                Clients { model: 2, ..Clients::new(Closed(2, 0.0), 16..=16) },
            );
        }
        scenario.groups.push((spec, (1..=100).collect()));
        let work = work(&scenario, &run(&scenario));
        let share = 1.0 - work[0] / work.iter().sum::<f64>();
        assert!((share - due).abs() <= 0.05, "{share}, not {due}");
    }
}

#[test]
fn time_on_cpus_is_neither_capped_nor_held_against_a_share() {
    let plain = TenantSpec::default();
    let mut scenario =
        own_models(servers(&[1.0], 1), &[TenantSpec { cap: Some(0.6), ..plain }, plain]);
    scenario.models[2] = Model { on_cpu: true, instances: 2, ..Model::batched(10.0, 0.0, 16) };
    scenario.clients.push(Clients { model: 2, ..scenario.clients[0].clone() });
    let work = work(&scenario, &run(&scenario));
    assert!((work[0] / (work[0] + work[1]) - 0.5).abs() <= 0.05 && work[2] > 17.0, "{work:?}");
}

#[test]
fn shapes_that_cannot_merge_wait_in_the_gateway() {
    let clients = Clients { widths: 20..=70, ..Clients::new(Closed(100, 0.0), 3..=10) };
    let model = Model { preferred: &[150], ..Model::batched(4.0, 0.005, 200) };
    let outcome = run(&scenario(model, &[1.0], clients, 5.0));
    let (ratio, gpus) =
        (outcome.queue_seconds / outcome.compute_seconds, outcome.gpus(0, 1.0..5.0));
    assert!(ratio <= 4.0 && gpus > 0.97, "{ratio} and {gpus}");
}

#[test]
fn a_pipelined_sequence_fills_a_long_path() {
    let clients =
        Clients { steps: Some(2000), is_pipelined: true, ..Clients::new(Burst(1), 1..=1) };
    let mut scenario =
        scenario(Model { slots: Some(8), ..Model::batched(0.4, 0.0, 8) }, &[1.0; 2], clients, 0.0);
    scenario.servers.iter_mut().for_each(|server| server.round_trip_ms = 20.0);
    let outcome = run(&scenario);
    assert_eq!(outcome.served(0.0..(2000.0 * 0.0004 + 0.02) / 0.95).count(), 2000);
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

fn unbatched(ms: f64) -> Model {
    Model { delay_ms: None, ..Model::batched(ms - 2.0, 2.0, 8) }
}

#[test]
fn a_confined_request_does_not_lose_its_moment_to_another_queue() {
    let affinity = Affinity { allowed: Pools(1), ..Affinity::ANY };
    let confined = Clients { affinity, ..Clients::new(Poisson(5.0), 1..=1) };
    let mut scenario = scenario(unbatched(50.0), &[1.0; 3], confined, 20.0);
    scenario.servers[2].pool = 1;
    let affinity = Affinity { preferred: Pools(1), ..Affinity::ANY };
    let busy = Clients { from: 5.0, affinity, ..Clients::new(Closed(8, 0.0), 1..=1) };
    add_tenant(&mut scenario, TenantSpec::default(), busy);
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
            let burst = Clients { from: 8.0, ..Clients::new(Burst(each), 1..=1) };
            add_tenant(&mut scenario, TenantSpec::default(), burst);
        }
        assert!(run(&scenario).share(1, 8.0..8.3) > 0.0, "{tenants} tenants");
    }
}
