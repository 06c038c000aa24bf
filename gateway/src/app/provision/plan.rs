//! Which jobs to submit and to end. It does no I/O, and has no clock of its own.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

const LONGEST_BACK_OFF: Duration = Duration::from_secs(3600);
/// A job that is still there this long after it was told to go is cancelled.
const TIME_TO_LEAVE: Duration = Duration::from_secs(120);

pub struct Rules {
    pub min: u32,
    pub max: u32,
    pub interval: Duration,
    pub scale_down_after: Duration,
    pub start_timeout: Duration,
}

pub struct Job {
    pub id: String,
    pub state: State,
    /// Requests in flight.
    pub load: u32,
}

/// In the order in which jobs are given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Pending,
    /// It runs, and no node of its is up.
    Starting,
    Serving,
    /// The batch system will not run it until somebody steps in.
    Held,
    Ending,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Submit,
    Drain(String),
    Cancel(String),
}

pub struct Planner {
    rules: Rules,
    began: Instant,
    /// Recent numbers of jobs wanted, falling, each with when it last was.
    peaks: VecDeque<(Instant, u32)>,
    known: HashMap<String, Record>,
    /// Rounds with a failed job, since a new one last came up.
    failures: u32,
    next_try: Instant,
}

#[derive(Default)]
struct Record {
    has_served: bool,
    starting_since: Option<Instant>,
    dismissed_at: Option<Instant>,
}

impl Planner {
    pub fn new(rules: Rules, now: Instant) -> Planner {
        let (peaks, known, failures) = Default::default();
        Planner { rules, began: now, peaks, known, failures, next_try: now }
    }

    /// `None` if the batch system refused it.
    pub fn note_submission(&mut self, now: Instant, job: Option<&str>) {
        match job {
            Some(job) => drop(self.known.insert(job.into(), Record::default())),
            None => self.back_off(now),
        }
    }

    fn back_off(&mut self, now: Instant) {
        self.failures += 1;
        let pause = self.rules.interval.saturating_mul(2u32.saturating_pow(self.failures));
        self.next_try = now + pause.min(LONGEST_BACK_OFF);
    }

    /// It follows demand up at once, and down only when that has lasted.
    pub fn plan(&mut self, now: Instant, wanted: u32, jobs: &[Job]) -> Vec<Action> {
        let mut actions = self.review(now, jobs);
        let wanted = wanted.clamp(self.rules.min, self.rules.max);
        let kept = self.most_wanted_of_late(now, wanted) as usize;
        let is_useful =
            |job: &&Job| job.state <= State::Serving && self.known[&job.id].dismissed_at.is_none();
        let mut useful: Vec<_> = jobs.iter().filter(is_useful).collect();

        let is_on_trial = useful.iter().any(|job| job.state < State::Serving);
        let allowed = match self.failures {
            0 => usize::MAX,
            _ => usize::from(now >= self.next_try && !is_on_trial),
        };
        let room = (self.rules.max as usize).saturating_sub(jobs.len());
        let missing = (wanted as usize).saturating_sub(useful.len());
        actions.extend((0..missing.min(room).min(allowed)).map(|_| Action::Submit));

        // The newest of those that are pending would start last.
        useful.reverse();
        useful.sort_by_key(|job| (job.state, job.load));
        for job in &useful[..useful.len().saturating_sub(kept)] {
            self.known.entry(job.id.clone()).or_default().dismissed_at = Some(now);
            let action = if job.state == State::Pending { Action::Cancel } else { Action::Drain };
            actions.push(action(job.id.clone()));
        }
        actions
    }

    /// Finds the jobs that have failed, and cancels those that linger.
    fn review(&mut self, now: Instant, jobs: &[Job]) -> Vec<Action> {
        let (mut before, mut actions, mut has_failure) =
            (std::mem::take(&mut self.known), Vec::new(), false);
        for Job { id, state, .. } in jobs {
            let mut record = before.remove(id).unwrap_or_default();
            if *state == State::Serving && !std::mem::replace(&mut record.has_served, true) {
                self.failures = 0;
            }
            record.starting_since =
                (*state == State::Starting).then(|| record.starting_since.unwrap_or(now));
            let is_over = |since: Option<Instant>, limit| since.is_some_and(|it| now - it >= limit);
            let has_failed = record.dismissed_at.is_none()
                && (*state == State::Held
                    || is_over(record.starting_since, self.rules.start_timeout));
            if has_failed || is_over(record.dismissed_at, TIME_TO_LEAVE) {
                record.dismissed_at = Some(now);
                actions.push(Action::Cancel(id.clone()));
            }
            has_failure |= has_failed;
            self.known.insert(id.clone(), record);
        }
        if has_failure
            || before.values().any(|gone| !gone.has_served && gone.dismissed_at.is_none())
        {
            self.back_off(now);
            let pause = humantime::format_duration(self.next_try - now);
            tracing::warn!(
                "a job has failed without serving, so the next comes in {pause}; see its output"
            );
        }
        actions
    }

    /// What was wanted before a restart is not known, so it may have been the most.
    fn most_wanted_of_late(&mut self, now: Instant, wanted: u32) -> u32 {
        let memory = self.rules.scale_down_after;
        self.peaks.retain(|&(at, peak)| peak > wanted && now - at < memory);
        self.peaks.push_back((now, wanted));
        if now - self.began < memory { self.rules.max } else { self.peaks[0].1 }
    }
}

#[cfg(test)]
mod tests {
    use super::{Action::*, State::*, *};

    struct Rig(Planner, Instant);

    impl Rig {
        fn new(min: u32) -> Rig {
            let [interval, scale_down_after, start_timeout] =
                [10, 300, 900].map(Duration::from_secs);
            let now = Instant::now();
            Rig(
                Planner::new(Rules { min, max: 4, interval, scale_down_after, start_timeout }, now),
                now,
            )
        }

        /// Each job's id is also its load.
        fn at(&mut self, seconds: u64, wanted: u32, jobs: &[(u32, State)]) -> Vec<Action> {
            let jobs = jobs.iter().map(|&(id, state)| Job { id: id.to_string(), state, load: id });
            self.0.plan(self.1 + Duration::from_secs(seconds), wanted, &Vec::from_iter(jobs))
        }
    }

    #[test]
    fn pending_jobs_count_and_the_bounds_hold() {
        assert_eq!(Rig::new(1).at(0, 0, &[]), [Submit]);
        assert_eq!(Rig::new(0).at(0, 3, &[(1, Pending), (2, Starting)]), [Submit]);
        assert_eq!(Rig::new(0).at(0, 99, &[(1, Serving), (2, Ending)]), [Submit, Submit]);
    }

    #[test]
    fn jobs_go_only_when_demand_has_stayed_low_and_the_least_useful_first() {
        let (mut rig, jobs) = (Rig::new(0), [(3, Serving), (2, Serving), (4, Pending)]);
        assert_eq!(rig.at(0, 0, &jobs), []);
        assert_eq!(rig.at(200, 3, &jobs), []);
        assert_eq!(rig.at(490, 1, &jobs), []);
        assert_eq!(rig.at(500, 1, &jobs), [Cancel("4".into()), Drain("2".into())]);
        assert_eq!(rig.at(510, 1, &jobs[..2]), []);
        assert_eq!(rig.at(620, 1, &jobs[..2]), [Cancel("2".into())]);
        assert_eq!(rig.at(630, 2, &jobs[..1]), [Submit]);
    }

    #[test]
    fn after_failures_one_job_is_tried_at_growing_gaps_until_one_serves() {
        let (mut rig, mut tries) = (Rig::new(0), Vec::new());
        for seconds in (0..200).step_by(10) {
            for _ in rig.at(seconds, 2, &[]) {
                rig.0.note_submission(rig.1, Some("1"));
                tries.push(seconds);
            }
        }
        assert_eq!(tries, [0, 0, 30, 80, 170]);
        assert_eq!(rig.at(1000, 3, &[(5, Pending)]), []);
        assert_eq!(rig.at(1010, 3, &[(5, Serving)]), [Submit, Submit]);
        assert_eq!(rig.at(1020, 1, &[]), [Submit], "one that has served may end");
    }

    #[test]
    fn a_job_that_is_held_or_never_comes_up_is_cancelled_as_failed() {
        assert_eq!(Rig::new(0).at(0, 1, &[(1, Held)]), [Cancel("1".into())]);
        let mut rig = Rig::new(0);
        assert_eq!(rig.at(0, 1, &[(1, Starting)]), []);
        assert_eq!(rig.at(900, 1, &[(1, Starting)]), [Cancel("1".into())]);
    }
}
