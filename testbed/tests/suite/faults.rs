//! Sick and lost servers, in simulated time.

use testbed::sim::{Arrivals::*, Change, Clients, End, Model, Outcome, Poison, Scenario, run};
use tidegate_scheduler::{
    self as scheduler, Dispatch, Event, Execution, Health, LaneSpec, ModelId, Request, Scheduler,
    ServerId, Time,
};

use crate::scheduling::scenario;

fn failures(outcome: &Outcome) -> usize {
    outcome.records.len() - outcome.served(0.0..f64::MAX).count()
}

#[test]
fn a_request_that_breaks_gpus_costs_two_servers_and_no_other_request() {
    for (servers, callers, seed) in
        (0..10).flat_map(|seed| [(6, 200, seed), (6, 3, seed), (3, 40, seed)])
    {
        let clients = Clients::new(Closed(callers, 0.01), 1..=8);
        let mut scenario = Scenario {
            seed,
            ..scenario(Model::batched(5.0, 1.0, 32), &vec![1.0; servers], clients, 6.0)
        };
        scenario.models.push(scenario.models[0]);
        scenario.clients.push(Clients { model: 1, ..scenario.clients[0].clone() });
        scenario.clients.push(Clients {
            from: 2.0,
            poison: Some((Poison::BreaksGpu, 1.0)),
            ..Clients::new(Burst(1), 4..=4)
        });
        let outcome = run(&scenario);
        assert!(
            outcome.records.iter().all(|record| record.is_poison == (record.end == End::Failed))
        );
        assert_eq!(
            (failures(&outcome), outcome.crashes, outcome.gpus_at_end),
            (1, 2, servers as u32 - 2)
        );
    }
}

#[test]
fn a_failing_server_costs_only_a_few_requests_that_cannot_be_repeated() {
    for fault in [Change::FailFast, Change::BreakGpu] {
        for (callers, steps) in [(1, None), (60, None), (1, Some(3)), (6, Some(3))] {
            let clients = Clients {
                is_repeatable: false,
                steps,
                ..Clients::new(Closed(callers, 0.0), 1..=1)
            };
            let model = Model { slots: steps.map(|_| 8), ..Model::batched(5.0, 1.0, 4) };
            let mut scenario = scenario(model, &[3.0, 1.0, 1.0], clients, 20.0);
            scenario.changes.push((2.0, 0, fault));
            let lost = failures(&run(&scenario));
            assert!(
                (1..=20).contains(&lost),
                "{lost} lost to {fault:?}, with {callers} and {steps:?}"
            );
        }
    }
}

#[test]
fn the_survivors_of_a_preemption_run_at_full_speed() {
    for (fixed_ms, apart) in [(100.0, 0.0), (100.0, 0.03), (5.0, 0.0), (5.0, 0.03)] {
        let model = Model::batched(fixed_ms, 1.0, 64);
        let mut scenario = scenario(model, &[1.0; 6], Clients::new(Closed(300, 0.0), 2..=2), 8.0);
        scenario.changes =
            (0..4).map(|server| (5.0 + apart * server as f64, server, Change::Crash)).collect();
        let outcome = run(&scenario);
        let speed = outcome.rows_per_second(5.2..8.0) / (2.0 * 64.0 / model.seconds(64));
        assert!(
            failures(&outcome) == 0 && speed > 0.9,
            "{} failed, at {speed}",
            failures(&outcome)
        );
    }
}

#[test]
fn the_gateways_own_pause_says_nothing_about_servers() {
    let clients = Clients::new(Closed(60, 0.0), 8..=8);
    let scenario = scenario(Model::batched(2.0, 2.0, 64), &[1.0, 2.0, 4.0], clients, 11.0);
    let outcome = run(&Scenario { pause: Some(5.0..10.0), ..scenario });
    let speed = outcome.rows_per_second(10.2..11.0) / outcome.rows_per_second(2.0..5.0);
    assert!(outcome.rescues == 0 && speed > 0.95, "{} copies, at {speed}", outcome.rescues);
}

#[test]
fn servers_that_come_and_go_cost_no_request() {
    let clients = Clients::new(Closed(60, 0.0), 8..=8);
    let mut scenario = scenario(Model::batched(2.0, 2.0, 64), &[1.0; 3], clients, 8.0);
    scenario.changes =
        vec![(0.0, 2, Change::Leave), (2.0, 0, Change::Leave), (4.0, 2, Change::Join)];
    let outcome = run(&scenario);
    assert_eq!((failures(&outcome), outcome.share(0, 2.5..8.0)), (0, 0.0));
    assert!(outcome.share(2, 5.0..8.0) > 0.45);
}

fn add_server(pool: &mut Scheduler, models: &[ModelId], health: Health) -> ServerId {
    let server = pool.add_server(Default::default());
    for &model in models {
        pool.set_lane(Time(0), server, model, Some(LaneSpec::new(8, Execution::Serial)));
    }
    pool.handle_health(Time(0), server, health);
    server
}

fn dispatched(pool: &mut Scheduler) -> Vec<Dispatch> {
    let events = std::iter::from_fn(|| pool.poll_event());
    events.filter_map(|it| if let Event::Dispatch(it) = it { Some(it) } else { None }).collect()
}

#[test]
fn a_request_waits_for_its_lost_server_among_many_busy_ones() {
    let mut pool = Scheduler::default();
    for _ in 0..20 {
        let model = pool.add_model();
        add_server(&mut pool, &[model], Health::Up);
        pool.handle_request(Time(0), Request::new(model, 1));
    }
    let orphan = pool.add_model();
    let lost = add_server(&mut pool, &[orphan], Health::Down);
    pool.handle_request(Time(0), Request::new(orphan, 1));
    pool.handle_timeout(Time(0).plus(0.2));
    assert_eq!(dispatched(&mut pool).len(), 20);
    pool.handle_health(Time(0).plus(0.3), lost, Health::Up);
    assert_eq!(dispatched(&mut pool)[0].server, lost);
}

#[test]
fn a_reply_from_before_a_gpu_broke_does_not_clear_its_server() {
    let mut pool = Scheduler::default();
    let model = pool.add_model();
    add_server(&mut pool, &[model], Health::Up);
    let submit = |pool: &mut Scheduler, at| {
        pool.handle_request(Time(at), Request { repeatable: false, ..Request::new(model, 1) });
    };
    (0..2).for_each(|_| submit(&mut pool, 1));
    let [earlier, poison] = dispatched(&mut pool)[..] else { panic!("both should be sent") };
    pool.handle_finish(Time(2), poison.permit, scheduler::Outcome::Fatal);
    pool.handle_finish(Time(3), earlier.permit, scheduler::Outcome::Served);
    (0..2).for_each(|_| submit(&mut pool, 4));
    assert_eq!(dispatched(&mut pool).len(), 1, "it still gets one request at a time");
}
