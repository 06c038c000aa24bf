use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::{Entry, Exit, Line};
use crate::{RequestId, Time};

fn entry(caller: u64, priority: u64, arrival: u64, cost: u32) -> Entry {
    let rank = (caller, priority, arrival);
    Entry { id: RequestId::default(), rank, size: 1.0, since: Time(0), cost }
}

/// Arrivals are numbered from 0.
fn line_of(requests: &[(u64, u32)]) -> Line {
    let mut line = Line::default();
    for (arrival, &(caller, cost)) in requests.iter().enumerate() {
        line.push(entry(caller, 0, arrival as u64, cost), false);
    }
    line
}

fn arrivals(line: &Line) -> Vec<u64> {
    line.entries().map(|entry| entry.rank.2).collect()
}

#[test]
fn callers_take_turns_by_cost_behind_requests_that_are_back_from_a_server() {
    let mut line = line_of(&[(1, 2), (1, 2), (1, 2), (2, 1), (2, 1), (2, 1)]);
    line.push(entry(1, 0, 9, 2), true);
    assert_eq!(arrivals(&line), [9, 0, 3, 4, 1, 5, 2]);
    assert_eq!(line.last().unwrap().rank.2, 2);
}

#[test]
fn a_withdrawal_passes_its_turn_to_the_callers_next_request() {
    let mut line = line_of(&[(1, 5), (2, 1), (2, 1), (1, 5)]);
    line.remove((1, 0, 0), Exit::Withdrawn);
    assert_eq!(arrivals(&line), [3, 1, 2]);
}

#[test]
fn going_out_of_turn_is_paid_for_but_not_by_those_that_were_passed() {
    let mut line = line_of(&[(1, 1), (1, 1), (1, 3), (2, 2), (2, 2), (2, 2), (2, 2)]);
    line.remove((1, 0, 2), Exit::Dispatched);
    line.push(entry(1, 0, 7, 1), false);
    line.push(entry(1, 0, 8, 1), false);
    assert_eq!(arrivals(&line), [0, 3, 1, 4, 7, 5, 6, 8]);
}

#[test]
fn a_flood_keeps_the_order_of_its_priorities_through_withdrawals() {
    let (mut line, mut expected) = (Line::default(), Vec::new());
    for arrival in 0..1000 {
        let next = entry(1, arrival * 7 % 5, arrival, 1);
        line.push(next, false);
        expected.push(next.rank);
        expected.sort_unstable();
        if arrival % 3 == 0 {
            let index = if arrival % 2 == 0 { 0 } else { arrival as usize * 31 % expected.len() };
            assert!(line.remove(expected.remove(index), Exit::Withdrawn).is_some());
        }
        assert!(line.entries().map(|entry| entry.rank).eq(expected.iter().copied()));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn every_request_is_served_once_and_in_the_order_that_was_shown(
        actions in vec((0..8u8, 0..5u64, 0..3u64, prop_oneof![0..9u32, Just(u32::MAX)]), 0..80),
    ) {
        let (mut line, mut waiting) = (Line::default(), Vec::<Entry>::new());
        for (arrival, (action, caller, priority, cost)) in actions.into_iter().enumerate() {
            if action < 5 || waiting.is_empty() {
                waiting.push(entry(caller, priority, arrival as u64, cost));
                line.push(waiting[waiting.len() - 1], action == 0);
            } else {
                let rank = waiting.swap_remove(cost as usize % waiting.len()).rank;
                if action == 5 {
                    line.mark_late(rank);
                }
                let exit = if action == 6 { Exit::Dispatched } else { Exit::Withdrawn };
                prop_assert_eq!(line.remove(rank, exit).map(|entry| entry.rank), Some(rank));
            }
            prop_assert_eq!([line.len(), line.ids().count(), line.size() as usize], [waiting.len(); 3]);
            prop_assert_eq!(line.last().is_some(), !waiting.is_empty());
        }
        let shown: Vec<_> = line.entries().collect();
        prop_assert_eq!(shown.len(), waiting.len());
        for entry in shown {
            prop_assert_eq!(line.next(), Some(entry));
            line.remove(entry.rank, Exit::Dispatched);
        }
        prop_assert_eq!(line.len(), 0);
    }
}
