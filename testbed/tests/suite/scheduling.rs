//! What the scheduler achieves, in simulated time.

use std::time::Duration;

use testbed::sim::{Arrivals::*, Change, Clients, End, Model, Poison, Scenario, Server, run};
use tidegate_scheduler::{Affinity, Policy, Pools, Refusal};

pub fn scenario(model: Model, speeds: &[f64], clients: Clients, seconds: f64) -> Scenario {
    let servers = speeds.iter().copied().map(Server::new).collect();
    Scenario {
        models: vec![model],
        servers,
        clients: vec![clients],
        seconds,
        ..Scenario::default()
    }
}

/// Rows a second if every GPU ran only the largest batches that requests of `rows` can form.
fn capacity(scenario: &Scenario, rows: u32) -> f64 {
    let model = scenario.models[0];
    let batch = if model.delay_ms.is_some() { model.max_batch / rows * rows } else { rows };
    scenario
        .servers
        .iter()
        .map(|server| server.speed * f64::from(server.gpus * batch) / model.seconds(batch))
        .sum()
}

pub fn assert_all(what: &str, figures: Vec<(String, f64)>, holds: impl Fn(f64) -> bool) {
    println!("{what}: {figures:.3?}");
    let misses: Vec<_> = figures.iter().filter(|(_, figure)| !holds(*figure)).collect();
    assert!(misses.is_empty(), "{what}: {misses:.3?}");
}

#[test]
fn a_mixed_pool_has_half_the_tail_of_least_request() {
    let cases = [
        (Model::batched(2.0, 2.0, 64), vec![1.0, 2.0, 4.0], 154.0, 31),
        (Model::batched(5.0, 0.5, 128), vec![1.0, 6.0, 6.0, 3.0], 600.0, 63),
        (Model { delay_ms: None, ..Model::batched(10.0, 4.0, 16) }, vec![1.0, 5.0, 8.0], 230.0, 16),
    ];
    let figures = cases.map(|(model, speeds, rate, rows)| {
        let mut scenario = scenario(model, &speeds, Clients::new(Poisson(rate), 1..=rows), 60.0);
        let ours = run(&scenario).latency_ms(99.0, 2.0);
        scenario.settings.policy = Policy::LeastRequest;
        (format!("{speeds:?} at {ours:.1} ms"), ours / run(&scenario).latency_ms(99.0, 2.0))
    });
    assert_all("p99 over least-request's", figures.into(), |ratio| ratio < 0.55);
}

#[test]
fn saturated_servers_reach_97_percent_of_their_peak() {
    let near = Server::new(1.0);
    let delayed = |delay_ms, model| Model { delay_ms: Some(delay_ms), ..model };
    let cases = [
        ("large requests", Model::batched(2.0, 2.0, 64), near, 16),
        ("one row, large batches", Model::batched(40.0, 0.1, 128), near, 1),
        ("one row, cheap batches", Model::batched(1.0, 1.0, 256), near, 1),
        ("a batching delay", delayed(20.0, Model::batched(10.0, 1.0, 32)), near, 1),
        ("a long delay, cheap batches", delayed(30.0, Model::batched(0.2, 1.0, 500)), near, 4),
        ("four instances", Model::batched(10.0, 2.0, 16), Server { gpus: 4, ..near }, 2),
        (
            "eight unbatched",
            Model { delay_ms: None, ..Model::batched(5.0, 1.0, 8) },
            Server { gpus: 8, ..near },
            8,
        ),
        ("50 ms away", Model::batched(2.0, 1.0, 64), Server { round_trip_ms: 50.0, ..near }, 4),
        (
            "far, with a huge limit",
            Model::batched(0.5, 0.5, 4096),
            Server { round_trip_ms: 80.0, ..near },
            8,
        ),
        (
            "far and unbatched",
            Model { delay_ms: None, ..Model::batched(3.0, 0.0, 1) },
            Server { round_trip_ms: 50.0, ..near },
            1,
        ),
    ];
    let mut figures = Vec::new();
    for (name, model, server, rows) in cases {
        for (knows, has_statistics, has_config) in
            [("", true, true), (", no statistics", false, true), (", no config", false, false)]
        {
            let mut scenario =
                scenario(model, &[], Clients::new(Closed(1200, 0.0), rows..=rows), 12.0);
            scenario.servers = [1.0, 2.5]
                .map(|speed| Server { speed, has_statistics, has_config, ..server })
                .into();
            figures.push((
                format!("{name}{knows}"),
                run(&scenario).rows_per_second(4.0..12.0) / capacity(&scenario, rows),
            ));
        }
    }
    assert_all("throughput over peak", figures, |ratio| ratio >= 0.97);
}

#[test]
fn a_delay_longer_than_a_batch_costs_nothing_at_saturation() {
    let model = Model { delay_ms: Some(50.0), ..Model::batched(40.0, 0.5, 32) };
    let figures = [96, 128, 192].map(|clients| {
        let scenario = scenario(model, &[1.0, 2.0], Clients::new(Closed(clients, 0.0), 2..=2), 8.0);
        (
            format!("{clients} clients"),
            run(&scenario).rows_per_second(1.0..8.0) / capacity(&scenario, 2),
        )
    });
    assert_all("throughput over peak", figures.into(), |ratio| ratio >= 0.97);
}

#[test]
fn two_models_on_the_same_gpus_keep_them_full() {
    let mut scenario = scenario(
        Model::batched(8.0, 0.5, 32),
        &[1.0, 3.0],
        Clients::new(Closed(300, 0.0), 2..=2),
        12.0,
    );
    scenario.models.push(scenario.models[0]);
    scenario.clients.push(Clients { model: 1, ..scenario.clients[0].clone() });
    assert_all(
        "two models",
        vec![(String::new(), run(&scenario).rows_per_second(4.0..12.0) / capacity(&scenario, 2))],
        |ratio| ratio >= 0.97,
    );
}

#[test]
fn the_backlog_stays_in_the_gateway() {
    let mut scenario = scenario(
        Model::batched(2.0, 2.0, 64),
        &[2.0, 2.0],
        Clients::new(Closed(500, 0.0), 16..=16),
        10.0,
    );
    scenario.servers[1].fixed_window = Some(32);
    let most = run(&scenario).most_in_flight;
    assert!(most[0] <= 2 * 64 + 16 && most[1] == 32, "{most:?}");
}

#[test]
fn a_cold_burst_takes_little_more_than_its_work() {
    let cases = [
        (Model::batched(2.0, 2.0, 64), [1.0, 2.0, 4.0], 16),
        (Model::batched(1.0, 0.5, 1000), [0.1, 1.0, 2.0], 16),
        (Model::batched(4.0, 4.0, 8), [1.0, 1.0, 3.0], 1),
        (Model { delay_ms: None, ..Model::batched(20.0, 0.0, 1) }, [0.2, 1.0, 5.0], 1),
    ];
    let figures = cases.map(|(model, speeds, rows)| {
        let scenario = scenario(model, &speeds, Clients::new(Burst(1000), rows..=rows), 0.0);
        (
            format!("{speeds:?}"),
            run(&scenario).latency_ms(100.0, 0.0)
                / 1e3
                / (1000.0 * f64::from(rows) / capacity(&scenario, rows)),
        )
    });
    assert_all("time over work", figures.into(), |ratio| ratio <= 1.15);
}

#[test]
fn overload_with_deadlines_leaves_goodput_flat() {
    let mut figures = Vec::new();
    for (deadline_ms, load) in [(150.0, 2.0), (300.0, 2.0), (1000.0, 2.0), (1000.0, 5.0)] {
        let mut scenario = scenario(
            Model::batched(2.0, 2.0, 64),
            &[1.0, 2.0, 4.0],
            Clients::new(Burst(0), 1..=31),
            20.0,
        );
        let capacity = capacity(&scenario, 16);
        scenario.clients[0] = Clients {
            deadline_ms: Some(deadline_ms),
            ..Clients::new(Poisson(load * capacity / 16.0), 1..=31)
        };
        let outcome = run(&scenario);
        let in_time = outcome
            .served(5.0..20.0)
            .filter(|record| record.ended - record.arrived <= deadline_ms / 1e3);
        figures.push((
            format!("{deadline_ms} ms at {load}x"),
            in_time.map(|record| f64::from(record.rows)).sum::<f64>() / 15.0 / capacity,
        ));
    }
    assert_all("goodput over capacity", figures, |ratio| ratio >= 0.95);
}

#[test]
fn a_stale_estimate_fails_no_request_that_could_be_served() {
    let clients = Clients { deadline_ms: Some(100.0), ..Clients::new(Poisson(2.0), 8..=8) };
    let mut scenario = scenario(Model::batched(2.0, 2.0, 64), &[0.05], clients, 60.0);
    scenario.changes.push((20.0, 0, Change::Speed(4.0)));
    let outcome = run(&scenario);
    let later: Vec<_> = outcome.records.iter().filter(|record| record.arrived > 21.0).collect();
    assert!(later.len() > 50 && later.iter().all(|record| record.end == End::Served { server: 0 }));
}

#[test]
fn a_slowdown_and_a_recovery_are_followed_within_five_seconds() {
    for has_statistics in [true, false] {
        let mut scenario = scenario(
            Model::batched(2.0, 2.0, 64),
            &[4.0, 2.0],
            Clients::new(Poisson(30.0), 16..=16),
            40.0,
        );
        scenario.servers.iter_mut().for_each(|server| server.has_statistics = has_statistics);
        scenario.changes = vec![(10.0, 0, Change::Speed(0.4)), (25.0, 0, Change::Speed(4.0))];
        let outcome = run(&scenario);
        let shares = [5.0..10.0, 15.0..25.0, 30.0..35.0].map(|during| outcome.share(0, during));
        assert!(
            shares[0] > 0.75 && shares[1] < 0.1 && shares[1] > 0.0 && shares[2] > 0.75,
            "{shares:?}"
        );
    }
}

#[test]
fn a_server_that_others_keep_busy_gets_less() {
    let mut scenario = scenario(
        Model::batched(2.0, 2.0, 64),
        &[2.2, 2.0],
        Clients::new(Poisson(20.0), 16..=16),
        30.0,
    );
    assert!(run(&scenario).share(0, 5.0..30.0) > 0.6);
    scenario.clients.push(Clients { bypass: Some(0), ..Clients::new(Poisson(60.0), 16..=16) });
    let share = run(&scenario).share(0, 5.0..30.0);
    assert!(share < 0.2, "{share}");
}

#[test]
fn work_migrates_only_when_it_has_waited_and_the_other_pool_starves() {
    let prefers = |pool: u8| Affinity {
        preferred: Pools(1 << pool),
        migrate_after: Duration::from_millis(100),
        ..Affinity::ANY
    };
    let with = |affinity, count| Clients { affinity, ..Clients::new(Closed(count, 0.0), 16..=16) };
    let mut scenario =
        scenario(Model::batched(2.0, 2.0, 64), &[2.0, 2.0], with(prefers(0), 3), 10.0);
    scenario.servers[1].pool = 1;
    assert_eq!(run(&scenario).migrations, 0, "short waits stay at home");

    scenario.clients = vec![with(prefers(0), 100)];
    assert!(
        run(&scenario).rows_per_second(2.0..10.0) > 0.97 * capacity(&scenario, 16),
        "a backlog fills both pools"
    );

    scenario.clients.push(with(prefers(1), 100));
    let outcome = run(&scenario);
    assert!(
        outcome
            .served(0.0..10.0)
            .all(|record| record.end == End::Served { server: record.clients }),
        "busy pools take no guests"
    );

    scenario.clients = vec![with(Affinity { allowed: Pools(1), ..prefers(0) }, 100)];
    assert_eq!(run(&scenario).share(1, 0.0..20.0), 0.0, "confined work never leaves");
}

#[test]
fn each_fault_costs_no_request_and_the_server_comes_back() {
    for fault in [Change::Crash, Change::Freeze, Change::HangGpu, Change::FailFast] {
        let mut scenario = scenario(
            Model::batched(2.0, 2.0, 64),
            &[2.0, 2.0, 2.0],
            Clients::new(Closed(12, 0.0), 8..=8),
            45.0,
        );
        scenario.changes = vec![(5.0, 0, fault), (25.0, 0, Change::Recover)];
        let outcome = run(&scenario);
        assert_eq!(outcome.served(0.0..60.0).count(), outcome.records.len(), "{fault:?}");
        assert!(outcome.latency_ms(100.0, 0.0) < 5000.0, "{fault:?}");
        assert!(
            outcome.rows_per_second(10.0..25.0) > 0.85 * capacity(&scenario, 8) * 2.0 / 3.0,
            "{fault:?}"
        );
        assert!(outcome.share(0, 35.0..45.0) > 0.25, "{fault:?}");
    }
}

#[test]
fn a_poison_request_kills_two_servers_and_no_other_request() {
    let mut scenario = scenario(
        Model::batched(2.0, 2.0, 64),
        &[1.0, 2.0, 4.0],
        Clients::new(Closed(40, 0.0), 4..=4),
        5.0,
    );
    scenario
        .clients
        .push(Clients { poison: Some((Poison::Crashes, 1.0)), ..Clients::new(Burst(1), 4..=4) });
    let outcome = run(&scenario);
    let failed: Vec<_> =
        outcome.records.iter().filter(|record| !matches!(record.end, End::Served { .. })).collect();
    assert!(
        matches!(failed[..], [record] if record.is_poison && record.end == End::Refused(Refusal::Poison)),
        "{failed:?}"
    );
    assert_eq!(outcome.crashes, 2);
}

#[test]
fn thousands_of_jobs_fill_hundreds_of_servers() {
    let speeds: Vec<f64> = (0..200).map(|index| [0.25, 1.0, 2.0][index % 3]).collect();
    let scenario = scenario(
        Model::batched(10.0, 10.0, 32),
        &speeds,
        Clients::new(Closed(4000, 0.1), 8..=8),
        10.0,
    );
    assert_all(
        "at scale",
        vec![(String::new(), run(&scenario).rows_per_second(4.0..10.0) / capacity(&scenario, 8))],
        |ratio| ratio >= 0.97,
    );
}

#[test]
fn a_few_fast_servers_among_many_slow_ones_leave_no_request_behind() {
    let model = Model::batched(2.0, 2.0, 64);
    let figures = [(10, 0.5), (30, 0.9)].map(|(fast, load)| {
        let speeds: Vec<f64> = (0..200).map(|index| if index < fast { 8.0 } else { 1.0 }).collect();
        let rate = load * speeds.iter().sum::<f64>() / model.seconds(16);
        let outcome = run(&scenario(model, &speeds, Clients::new(Poisson(rate), 1..=31), 4.0));
        (format!("{fast} fast"), outcome.latency_ms(99.0, 3.0) / (1e3 * model.seconds(31)))
    });
    assert_all("p99 over the longest request's time on a slow server", figures.into(), |ratio| {
        ratio < 1.25
    });
}

#[test]
fn a_large_pool_at_light_load_finds_its_one_fast_server() {
    let speeds: Vec<f64> = (0..100).map(|index| if index == 57 { 20.0 } else { 1.0 }).collect();
    let clients = Clients::new(Poisson(200.0), 8..=8);
    let outcome = run(&scenario(Model::batched(2.0, 2.0, 64), &speeds, clients, 10.0));
    // One request in 16 may sample the others.
    assert_all("its share", vec![(String::new(), outcome.share(57, 5.0..10.0))], |it| it > 0.9);
}
