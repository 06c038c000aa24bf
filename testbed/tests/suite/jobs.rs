//! A burst of jobs that each die at a missed deadline, in simulated time.

use std::time::Duration;

use testbed::sim::{Arrivals::*, Clients, Model, Scenario, run};
use tidegate_scheduler::TenantSpec;

use crate::scheduling::scenario;

/// One server of 40 requests a second, which can keep 80 jobs alive.
fn jobs(groups: &[(f64, u32, u32)]) -> Scenario {
    let clients = groups.iter().map(|&(from, count, requests)| Clients {
        tenant: Some(0),
        from,
        deadline_ms: Some(2000.0),
        ..Clients::new(Jobs { count, within: 2.0, requests }, 1..=1)
    });
    let server = scenario(Model::batched(25.0, 0.0, 1), &[1.0], Clients::new(Burst(0), 1..=1), 0.0);
    Scenario { clients: clients.collect(), tenants: vec![TenantSpec::default()], ..server }
}

#[test]
fn held_jobs_all_finish_in_about_the_time_of_their_work() {
    for (count, requests) in [(240, 4), (240, 1), (240, 40), (2000, 4)] {
        let hold_jobs_above = Some(Duration::from_millis(500));
        let outcome = run(&Scenario { hold_jobs_above, ..jobs(&[(0.0, count, requests)]) });
        let ratio = outcome.records.last().unwrap().ended / (f64::from(count * requests) / 40.0);
        assert!(
            outcome.jobs_finished == [count] && ratio < 1.05,
            "{:?} in {ratio}",
            outcome.jobs_finished
        );
    }
}

#[test]
fn running_jobs_survive_a_burst_from_their_own_address_or_another() {
    for (running, address) in [(20, None), (20, Some(0)), (50, Some(0))] {
        let mut scenario = jobs(&[(0.0, running, 30), (4.0, 240, 4)]);
        scenario.clients[1].address = address;
        assert_eq!(run(&scenario).jobs_finished[0], running, "{address:?}");
    }
}

#[test]
fn age_counts_for_nothing_while_all_deadlines_can_be_met() {
    assert_eq!(run(&jobs(&[(0.0, 50, 20)])).jobs_finished, [50]);
}

#[test]
fn a_job_that_opens_its_connections_one_by_one_gets_them_all() {
    let figures =
        [(2, 3), (4, 3), (4, 1), (4, 20), (8, 3), (16, 3)].map(|(connections, requests)| {
            let mut scenario = jobs(&[(0.0, 240, requests)]);
            scenario.clients[0].connections = connections;
            let outcome =
                run(&Scenario { hold_jobs_above: Some(Duration::from_millis(500)), ..scenario });
            let ratio = outcome.records.last().unwrap().ended / (f64::from(240 * requests) / 40.0);
            (connections, requests, outcome.jobs_finished[0], ratio)
        });
    assert!(
        figures.iter().all(|&(.., finished, ratio)| finished == 240 && ratio < 1.15),
        "{figures:.2?}"
    );
}
