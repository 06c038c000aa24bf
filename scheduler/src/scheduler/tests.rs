//! Rules, one at a time. The testbed's simulator covers behaviour under load.

use std::time::Duration;

use crate::*;

const SERIAL: LaneSpec = LaneSpec::new(8, Execution::Serial);
const STATEFUL: LaneSpec = LaneSpec {
    sequences: Some(SequenceSpec { slots: 1, idle_limit: Duration::from_secs(1) }),
    ..SERIAL
};

/// Servers that each take one request at a time.
struct Rig {
    scheduler: Scheduler,
    now: Time,
    model: ModelId,
    servers: Vec<ServerId>,
}

impl Rig {
    fn new(lanes: &[LaneSpec]) -> Rig {
        let (mut scheduler, now) = (Scheduler::default(), Time(0));
        let model = scheduler.add_model();
        let servers = lanes.iter().map(|&lane| {
            let server =
                scheduler.add_server(ServerSpec { fixed_window: Some(1), ..Default::default() });
            scheduler.set_lane(now, server, model, Some(lane));
            scheduler.handle_health(now, server, Health::Up);
            server
        });
        Rig { servers: servers.collect(), scheduler, now, model }
    }

    fn submit(&mut self, change: impl FnOnce(&mut Request)) -> RequestId {
        let mut request = Request::new(self.model, 1);
        change(&mut request);
        self.scheduler.handle_request(self.now, request)
    }

    fn step(&mut self, key: u8, start: bool, end: bool) -> RequestId {
        self.submit(|request| {
            request.step = Some(Step { key: [key].into(), start, end, stream: None })
        })
    }

    fn events(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.scheduler.poll_event()).collect()
    }

    #[track_caller]
    fn dispatched(&mut self) -> Dispatch {
        match self.events()[..] {
            [Event::Dispatch(dispatch)] => dispatch,
            ref events => panic!("expected one dispatch, got {events:?}"),
        }
    }

    #[track_caller]
    fn refused(&mut self) -> (RequestId, Refusal, Option<Wait>) {
        let Event::Refuse { request, why, waited_for } = self.events()[0] else { panic!() };
        (request, why, waited_for)
    }

    fn finish(&mut self, dispatch: Dispatch, outcome: Outcome) -> Verdict {
        self.scheduler.handle_finish(self.now, dispatch.permit, outcome).0
    }

    fn answer_next(&mut self, outcome: Outcome) -> (ServerId, Verdict) {
        let dispatch = self.dispatched();
        (dispatch.server, self.finish(dispatch, outcome))
    }

    fn wait(&mut self, seconds: f64) {
        let end = self.now.plus(seconds);
        while let Some(at) = self.scheduler.poll_timeout().filter(|&at| at <= end) {
            self.now = self.now.max(at);
            self.scheduler.handle_timeout(self.now);
        }
        self.now = end;
    }

    /// Teaches the scheduler that a request of any size takes `seconds`.
    fn warm_up(&mut self, seconds: f64) {
        for rows in [1, 1, 1, 4, 4, 4, 1, 1] {
            self.submit(|request| request.size = rows.into());
            let dispatch = self.dispatched();
            self.wait(seconds);
            self.finish(dispatch, Outcome::Served);
        }
    }
}

#[test]
fn priority_orders_a_callers_own_requests_and_jumps_nobody_else() {
    let mut rig = Rig::new(&[SERIAL]);
    rig.submit(|_| {});
    let mut running = rig.dispatched();
    let ids = [(1, 9), (2, 9), (1, 9), (1, 1), (2, 9)]
        .map(|(caller, priority)| rig.submit(|r| (r.caller, r.priority) = (caller, priority)));
    for expected in [3, 1, 0, 4, 2] {
        rig.finish(running, Outcome::Served);
        running = rig.dispatched();
        assert_eq!(running.request, ids[expected]);
    }
}

#[test]
fn a_server_that_a_long_line_cannot_use_takes_other_work_at_once() {
    let mut rig =
        Rig::new(&[[LaneSpec { max_batch: 64, ..SERIAL }; 40].as_slice(), &[SERIAL]].concat());
    rig.submit(|request| request.rows = 9);
    let first = rig.dispatched();
    (0..400).for_each(|_| _ = rig.submit(|request| request.rows = 9));
    assert_eq!(rig.events().len(), 39);
    rig.finish(first, Outcome::Served);
    assert_eq!(rig.dispatched().server, first.server);
    rig.submit(|_| {});
    assert_eq!(rig.dispatched().server, rig.servers[40]);
}

#[test]
fn a_large_request_waits_for_a_server_that_fits_it_and_blocks_no_small_one() {
    let mut rig = Rig::new(&[SERIAL, LaneSpec { max_batch: 64, ..SERIAL }]);
    rig.submit(|request| request.rows = 9);
    let first = rig.dispatched();
    // One that fits nowhere also goes to the largest, for its error.
    let oversized = rig.submit(|request| request.rows = 65);
    let small = rig.submit(|_| {});
    let second = rig.dispatched();
    assert_eq!((&[second.server, first.server][..], second.request), (&rig.servers[..], small));
    rig.finish(second, Outcome::Served);
    assert_eq!(rig.events(), []);
    rig.finish(first, Outcome::Served);
    assert_eq!(rig.dispatched().request, oversized);
}

#[test]
fn an_abandoned_request_is_never_sent_and_a_running_one_keeps_its_capacity() {
    let mut rig = Rig::new(&[SERIAL]);
    let [running, abandoned, last] = [(); 3].map(|()| rig.submit(|_| {}));
    let dispatch = rig.dispatched();
    rig.scheduler.handle_cancel(rig.now, abandoned);
    rig.scheduler.handle_cancel(rig.now, running);
    assert_eq!(rig.events(), []);
    assert_eq!(rig.finish(dispatch, Outcome::Served), Verdict::Discard);
    assert_eq!(rig.dispatched().request, last);
}

#[test]
fn a_waiting_request_fails_early_only_when_the_fastest_server_could_not_make_it() {
    let mut rig = Rig::new(&[SERIAL]);
    rig.warm_up(0.2);
    rig.submit(|_| {});
    rig.dispatched();
    let deadline = rig.now.plus(1.0);
    let request = rig.submit(|request| request.finish_by = Some(deadline));
    rig.wait(0.8);
    assert_eq!(rig.events(), []);
    rig.wait(0.1);
    assert_eq!(rig.refused(), (request, Refusal::Hopeless, Some(Wait::FullWindows)));
}

#[test]
fn requests_wait_for_a_lost_server_and_not_for_an_unloaded_model() {
    let mut rig = Rig::new(&[SERIAL]);
    rig.scheduler.handle_health(rig.now, rig.servers[0], Health::Down);
    let request = rig.submit(|_| {});
    rig.wait(30.0);
    assert_eq!(rig.events(), []);
    rig.scheduler.set_lane(rig.now, rig.servers[0], rig.model, None);
    assert_eq!(rig.refused(), (request, Refusal::NoModel, Some(Wait::NoServer)));
}

#[test]
fn work_that_may_have_run_is_repeated_only_where_allowed() {
    for (outcome, verdict) in [
        (Outcome::Broken, Verdict::Deliver),
        (Outcome::Failed, Verdict::Deliver),
        (Outcome::Full, Verdict::Retry),
    ] {
        let mut rig = Rig::new(&[SERIAL, SERIAL]);
        rig.submit(|request| request.repeatable = false);
        assert_eq!(rig.answer_next(outcome).1, verdict, "{outcome:?}");
    }
}

#[test]
fn a_model_that_is_always_slow_is_left_alone() {
    let mut rig = Rig::new(&[SERIAL, SERIAL]);
    // It expects exactly one dispatch each time, the first included.
    rig.warm_up(60.0);
    assert_eq!(rig.events(), []);
}

#[test]
fn overdue_work_gets_one_copy_and_the_first_answer_wins() {
    let mut rig = Rig::new(&[SERIAL, SERIAL, SERIAL]);
    rig.warm_up(0.01);
    let request = rig.submit(|_| {});
    let original = rig.dispatched();
    rig.wait(60.0);
    let copy = rig.dispatched();
    assert!(copy.rescue && copy.server != original.server);
    assert_eq!(rig.finish(original, Outcome::Served), Verdict::Deliver);
    assert_eq!(rig.events(), [Event::Abort { request, permit: copy.permit }]);
    assert_eq!(rig.finish(copy, Outcome::Dropped), Verdict::Discard);
    assert!(rig.scheduler.is_idle() && rig.scheduler.lanes(rig.model).all(|lane| !lane.ejected));
}

#[test]
fn steps_run_in_order_on_their_server_and_starts_wait_for_a_slot() {
    let mut rig = Rig::new(&[STATEFUL, STATEFUL]);
    rig.step(1, true, false);
    let first = rig.dispatched();
    rig.step(2, true, false);
    rig.answer_next(Outcome::Served);
    let third_sequence = rig.step(3, true, false);
    let steps = [rig.step(1, false, false), rig.step(1, false, true)];
    assert_eq!(rig.events(), []);

    let mut running = first;
    for expected in steps.into_iter().chain([third_sequence]) {
        rig.finish(running, Outcome::Served);
        running = rig.dispatched();
        assert_eq!((running.request, running.server), (expected, first.server));
    }
}

#[test]
fn a_step_follows_once_the_one_before_is_written_to_the_same_stream() {
    let mut rig = Rig::new(&[STATEFUL]);
    let steps = [(true, 1), (false, 1), (false, 2)].map(|(start, stream)| {
        let step = Step { key: [1].into(), start, end: false, stream: Some(stream) };
        rig.submit(|request| request.step = Some(step))
    });
    for expected in &steps[..2] {
        let dispatch = rig.dispatched();
        assert_eq!(dispatch.request, *expected);
        rig.scheduler.handle_written(rig.now, dispatch.permit);
    }
    assert_eq!(rig.events(), []);
}

#[test]
fn only_a_sequence_without_a_slot_times_out() {
    let mut rig = Rig::new(&[STATEFUL]);
    let mut hurried = |key: u8, start| {
        rig.submit(|request| {
            request.step = Some(Step { key: [key].into(), start, end: false, stream: None });
            request.start_by = Some(Time(1));
        })
    };
    let (_, later, without_slot) = (hurried(1, true), hurried(1, false), hurried(2, true));
    let first = rig.dispatched();
    rig.wait(0.5);
    assert!(matches!(rig.refused(), (id, Refusal::QueueTimeout, _) if id == without_slot));
    rig.finish(first, Outcome::Served);
    assert_eq!(rig.dispatched().request, later);
}

#[test]
fn a_server_that_leaves_during_a_first_step_takes_its_lane_along() {
    let mut rig = Rig::new(&[STATEFUL]);
    rig.step(1, true, false);
    let first = rig.dispatched();
    rig.scheduler.remove_server(rig.now, first.server);
    rig.finish(first, Outcome::Served);
    rig.wait(1.0);
    rig.scheduler.set_window_parts(rig.now, |_, _| 0.5);
    assert!(rig.scheduler.fleet.models[rig.model].lanes.is_empty());
}

#[test]
fn an_idle_sequence_frees_its_slot() {
    let mut rig = Rig::new(&[STATEFUL]);
    rig.step(1, true, false);
    rig.answer_next(Outcome::Served);
    let waiting = rig.step(2, true, false);
    rig.wait(1.0);
    assert_eq!(rig.events(), []);
    rig.wait(1.0);
    assert_eq!(rig.dispatched().request, waiting);
}

#[test]
fn every_step_of_a_lost_sequence_is_told_so_and_none_is_replayed() {
    let mut rig = Rig::new(&[STATEFUL, STATEFUL]);
    let mut ids =
        vec![rig.step(1, true, false), rig.step(1, false, false), rig.step(1, false, false)];
    assert_eq!(rig.answer_next(Outcome::Crashed).1, Verdict::Discard);
    ids.push(rig.step(1, false, true));
    let events = rig.events();
    let is_told = |id| {
        events.iter().any(|event| matches!(*event, Event::Refuse { request, why: Refusal::SequenceLost, .. } if request == id))
    };
    assert!(events.len() == ids.len() && ids.into_iter().all(is_told), "{events:?}");
    let restart = rig.step(1, true, false);
    assert_eq!(rig.dispatched().request, restart);
}

#[test]
fn a_server_that_leaves_finishes_its_sequences() {
    let mut rig = Rig::new(&[STATEFUL, STATEFUL]);
    rig.step(1, true, false);
    let (home, _) = rig.answer_next(Outcome::Served);
    rig.scheduler.drain_lane(rig.now, home, rig.model);
    rig.step(1, false, true);
    let last = rig.dispatched();
    assert!(last.server == home && rig.scheduler.is_busy(home));
    rig.finish(last, Outcome::Served);
    assert!(!rig.scheduler.is_busy(home));
}

#[test]
fn an_end_frees_its_slot_even_if_its_client_has_left() {
    let mut rig = Rig::new(&[STATEFUL]);
    let whole = rig.step(1, true, true);
    let dispatch = rig.dispatched();
    let waiting = rig.step(2, true, false);
    rig.scheduler.handle_cancel(rig.now, whole);
    rig.finish(dispatch, Outcome::Served);
    assert_eq!(rig.dispatched().request, waiting);
}

#[test]
fn a_size_that_was_never_seen_is_not_failed_on_a_guess() {
    let mut rig = Rig::new(&[SERIAL]);
    for _ in 0..5 {
        rig.submit(|_| {});
        let dispatch = rig.dispatched();
        rig.wait(0.005);
        rig.finish(dispatch, Outcome::Served);
    }
    rig.submit(|_| {});
    rig.dispatched();
    let deadline = rig.now.plus(1.0);
    rig.submit(|request| (request.size, request.finish_by) = (1000.0, Some(deadline)));
    rig.wait(0.9);
    assert_eq!(rig.events(), []);
}

#[test]
fn an_absurd_size_that_is_refused_teaches_nothing() {
    let mut rig = Rig::new(&[SERIAL]);
    rig.warm_up(0.01);
    let speed = |rig: &Rig| rig.scheduler.lanes(rig.model).next().unwrap().rows_per_second;
    let before = speed(&rig);
    rig.submit(|request| request.size = 1e12);
    rig.answer_next(Outcome::Invalid);
    assert_eq!(speed(&rig), before);
}

#[test]
fn a_request_that_freezes_servers_reaches_only_two() {
    let mut rig = Rig::new(&[SERIAL; 4]);
    let request = rig.submit(|_| {});
    for _ in 0..2 {
        let server = rig.dispatched().server;
        rig.scheduler.handle_health(rig.now, server, Health::Silent);
    }
    rig.wait(61.0);
    assert!(
        matches!(rig.events()[..], [Event::Refuse { request: refused, why: Refusal::ServerLost, .. }, Event::Abort { .. }, ..] if refused == request)
    );
}

#[test]
fn overdue_work_on_the_only_server_outlasts_an_unload() {
    let mut rig = Rig::new(&[SERIAL]);
    rig.warm_up(0.01);
    rig.submit(|_| {});
    let dispatch = rig.dispatched();
    rig.wait(10.0);
    rig.scheduler.set_lane(rig.now, rig.servers[0], rig.model, None);
    assert_eq!(rig.finish(dispatch, Outcome::Served), Verdict::Deliver);
}

#[test]
fn an_ejected_lane_comes_back_even_if_no_request_can_be_repeated() {
    let mut rig = Rig::new(&[SERIAL, SERIAL]);
    let send = |rig: &mut Rig, outcome| {
        rig.submit(|request| request.repeatable = false);
        rig.answer_next(outcome).0
    };
    let ejected = rig.servers[0];
    rig.scheduler.fleet.blame_for_hang(rig.now, rig.model, ejected, rig.now);
    rig.wait(30.0);
    assert_ne!(send(&mut rig, Outcome::Served), ejected);
    rig.wait(40.0);
    assert_eq!(send(&mut rig, Outcome::Served), ejected);
}

#[test]
fn two_servers_that_fail_everything_do_not_excuse_each_other() {
    let mut rig = Rig::new(&[SERIAL; 3]);
    let lost = (0..100).filter(|_| {
        rig.submit(|request| request.repeatable = false);
        let dispatch = rig.dispatched();
        let fails = dispatch.server != rig.servers[2];
        rig.wait(0.005);
        rig.finish(dispatch, if fails { Outcome::Failed } else { Outcome::Served });
        fails
    });
    assert!(lost.count() <= 6);
    let ejected = rig.scheduler.lanes(rig.model).map(|lane| lane.ejected);
    assert_eq!(ejected.collect::<Vec<_>>(), [true, true, false]);
}

#[test]
fn a_suspect_that_its_host_fails_is_tried_on_another() {
    let mut rig = Rig::new(&[SERIAL; 3]);
    rig.submit(|_| {});
    let crashed = rig.dispatched();
    rig.scheduler.handle_health(rig.now, crashed.server, Health::Down);
    assert_eq!(rig.finish(crashed, Outcome::Crashed), Verdict::Retry);
    let failed = rig.dispatched();
    assert_eq!(rig.finish(failed, Outcome::Failed), Verdict::Retry);
    let last = rig.dispatched();
    assert!(last.way == Way::Trial && ![crashed.server, failed.server].contains(&last.server));
}

#[test]
fn a_held_request_runs_out_of_time_after_a_server_has_left() {
    let mut rig = Rig::new(&[STATEFUL, STATEFUL]);
    rig.step(1, true, false);
    let busy = rig.dispatched().server;
    let step = Step { key: [1].into(), start: false, end: false, stream: None };
    let held = rig.submit(|r| (r.step, r.finish_by) = (Some(step), Some(Time(0).plus(0.5))));
    let idle = *rig.servers.iter().find(|&&server| server != busy).unwrap();
    rig.scheduler.remove_server(rig.now, idle);
    rig.wait(0.6);
    let (request, why, _) = rig.refused();
    assert_eq!((request, why), (held, Refusal::Deadline));
}

#[test]
fn a_stream_that_has_begun_keeps_no_request_from_a_doubted_lane() {
    let mut rig = Rig::new(&[LaneSpec::new(8, Execution::Streaming)]);
    rig.scheduler.set_server(rig.now, rig.servers[0], ServerSpec::default());
    rig.submit(|request| request.repeatable = false);
    rig.answer_next(Outcome::Failed);

    let [_, second, _] = [(); 3].map(|()| rig.submit(|_| {}));
    let first = rig.dispatched();
    rig.scheduler.handle_answering(first.permit);
    rig.wait(0.0);
    assert_eq!(rig.dispatched().request, second);
}
