//! Lays a few waiting requests out over a few lanes, to find the best next move.
//!
//! A plan costs a steep function of each request's latency, so the latest requests count most.
//! It also pays for the lanes' time, whether spent on work, on a batch's overhead or idle, since
//! later arrivals wait for that. Each possible move is completed greedily, and the cheapest wins.

use smallvec::SmallVec;

use crate::{Time, lane::Batch, speed::Curve, traffic::Traffic};

pub const MOST_LANES: usize = 8;
pub const MOST_REQUESTS: usize = 8;
/// How many arrivals per lane are delayed by lost time, at full load. In simulations of eight
/// pools, values from 5 to 12 give tails within about 2% of each other.
const FOLLOWERS: f64 = 10.0;
/// A latency costs its sixth power up to this many times the mean, and its square beyond. Were it
/// steep throughout, a burst's oldest request would count for all, and many would end up late.
const KNEE: f64 = 2.5;

/// A lane, as far as a plan needs it. Times are seconds from now.
#[derive(Clone, Copy, Debug)]
pub struct Outlook {
    pub curve: Curve,
    /// The most rows that are merged into a batch. 0 if each request runs alone.
    pub most_rows: u32,
    /// Size per second in the largest batches.
    pub peak_rate: f64,
    /// What a reply takes beyond the server's work.
    pub delay: f64,
    pub free_in: f64,
    /// Its last batch, unless that has begun.
    pub staged: Batch,
    /// It admits a request now.
    pub is_open: bool,
    /// When it should be sent its next batch.
    pub due_in: f64,
}

/// Sends a request to a lane, each by its index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Move {
    pub request: usize,
    pub lane: usize,
}

/// A lane's end of a plan.
#[derive(Clone, Copy, Default)]
struct Tail {
    free_in: f64,
    batch: Batch,
}

pub struct Planner<'a> {
    lanes: &'a [Outlook],
    /// In the order of their turns.
    requests: &'a [Batch],
    /// The cost of a second of a lane, for each unit of its peak rate.
    price: f64,
    /// In seconds.
    knee: f64,
}

impl Outlook {
    pub fn is_due(&self) -> bool {
        self.is_open && self.due_in <= 0.0
    }
}

impl<'a> Planner<'a> {
    /// `backlog` is the size of all that waits.
    pub fn new(
        now: Time,
        lanes: &'a [Outlook],
        requests: &'a [Batch],
        backlog: f64,
        traffic: Traffic,
    ) -> Self {
        let sum = |term: &dyn Fn(&Outlook) -> f64| lanes.iter().map(term).sum::<f64>();
        let (count, peak) = (lanes.len() as f64, sum(&|lane| lane.peak_rate));
        let wait = (backlog + sum(&|lane| lane.free_in * lane.peak_rate)) / peak;
        let latency = wait + count / sum(&|lane| lane.curve.seconds(traffic.mean_size).recip());
        let followers = FOLLOWERS * count * (traffic.flow.at(now) / peak).min(1.0).powi(4);
        let knee = (KNEE * traffic.mean_latency).max(1e-6);
        Planner {
            lanes,
            requests,
            price: followers * steepness(latency / knee) / knee / peak,
            knee,
        }
    }

    /// The cost of a batch's latencies, if it ends in `free_in`.
    fn lateness(&self, lane: &Outlook, batch: Batch, free_in: f64) -> f64 {
        let requests = f64::from(batch.requests);
        let latency = batch.waited / requests + free_in + lane.delay;
        requests * cost(latency / self.knee)
    }

    /// `None` means that waiting for a busy lane is best.
    pub fn next_move(&self) -> Option<Move> {
        let moves = (0..self.requests.len())
            .flat_map(|request| (0..self.lanes.len()).map(move |lane| Move { request, lane }));
        let mut moves = moves.filter(|&candidate| self.is_timely(candidate)).peekable();
        moves.peek()?;
        let costs = moves.map(|candidate| (self.cost_with(candidate), Some(candidate)));
        costs
            .chain(self.cost_of_waiting().map(|cost| (cost, None)))
            .min_by(|a, b| a.0.total_cmp(&b.0))?
            .1
    }

    /// Sending any sooner would only give up choices.
    fn is_timely(&self, candidate: Move) -> bool {
        let lane = &self.lanes[candidate.lane];
        let joins = lane.staged.merge(self.requests[candidate.request], lane.most_rows).is_some();
        lane.is_due() || lane.is_open && joins
    }

    fn tails(&self, tail: impl Fn(&Outlook) -> Tail) -> SmallVec<[Tail; MOST_LANES]> {
        self.lanes.iter().map(tail).collect()
    }

    fn cost_with(&self, Move { request, lane }: Move) -> f64 {
        let mut tails = self.tails(|lane| Tail { free_in: lane.free_in, batch: lane.staged });
        let (tail, next) = (tails[lane], self.requests[request]);
        let cost;
        (cost, tails[lane]) =
            self.join(lane, tail, next).unwrap_or_else(|| self.follow(lane, tail, next));
        cost + self.complete(&mut tails, Some(request))
    }

    /// The lanes that are due stay idle until a busy one is free. `None` if none is busy.
    fn cost_of_waiting(&self) -> Option<f64> {
        let busy = self.lanes.iter().filter(|lane| !lane.is_due());
        let pause = busy.map(|lane| lane.free_in).reduce(f64::min)?;
        let mut tails =
            self.tails(|lane| Tail { free_in: lane.free_in.max(pause), ..Tail::default() });
        let idle = self.lanes.iter().map(|lane| lane.peak_rate * (pause - lane.free_in).max(0.0));
        Some(self.price * idle.sum::<f64>() + self.complete(&mut tails, None))
    }

    /// Puts each request but the one `sent` where it adds the least cost.
    fn complete(&self, tails: &mut [Tail], sent: Option<usize>) -> f64 {
        let mut total = 0.0;
        for (index, &request) in
            self.requests.iter().enumerate().filter(|&(index, _)| Some(index) != sent)
        {
            let mut best = (f64::INFINITY, 0, tails[0]);
            for (lane, &tail) in tails.iter().enumerate() {
                // If the first is to run where it could be sent now, nothing is gained by waiting.
                if sent.is_none() && index == 0 && self.lanes[lane].is_due() {
                    continue;
                }
                let ways = [Some(self.follow(lane, tail, request)), self.join(lane, tail, request)];
                for (cost, tail) in ways.into_iter().flatten() {
                    if cost < best.0 {
                        best = (cost, lane, tail);
                    }
                }
            }
            total += best.0;
            tails[best.1] = best.2;
        }
        total
    }

    /// The cost of running `request` in a batch of its own after `tail`, and the new tail.
    fn follow(&self, lane: usize, tail: Tail, request: Batch) -> (f64, Tail) {
        let lane = &self.lanes[lane];
        let seconds = lane.curve.seconds(request.size);
        // An idle server begins with the first request that reaches it.
        let batch = if tail.free_in > 0.0 { request } else { Batch::default() };
        let free_in = tail.free_in + seconds;
        let cost = self.lateness(lane, request, free_in) + self.price * lane.peak_rate * seconds;
        (cost, Tail { free_in, batch })
    }

    /// The same for running it in `tail`'s batch, whose other requests then wait for it.
    fn join(&self, lane: usize, tail: Tail, request: Batch) -> Option<(f64, Tail)> {
        let lane = &self.lanes[lane];
        let batch = tail.batch.merge(request, lane.most_rows)?;
        let seconds = lane.curve.per_unit * request.size;
        let free_in = tail.free_in + seconds;
        let delay = self.lateness(lane, tail.batch, free_in)
            - self.lateness(lane, tail.batch, tail.free_in);
        let cost =
            self.lateness(lane, request, free_in) + delay + self.price * lane.peak_rate * seconds;
        Some((cost, Tail { free_in, batch }))
    }
}

/// Of a latency, in knees. The two pieces meet without a bend.
fn cost(latency: f64) -> f64 {
    if latency < 1.0 { latency.powi(6) } else { 3.0 * latency * latency - 2.0 }
}

/// The derivative of [`cost`].
fn steepness(latency: f64) -> f64 {
    6.0 * latency.powi(5).min(latency)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// At speed 1, a batch takes 2 ms and 2 ms a row.
    fn lane(speed: f64, free_ms: f64) -> Outlook {
        let curve = Curve { fixed: 0.002 / speed, per_unit: 0.002 / speed };
        Outlook {
            curve,
            most_rows: 64,
            peak_rate: 64.0 / curve.seconds(64.0),
            delay: 0.0,
            free_in: free_ms / 1e3,
            staged: Batch::default(),
            is_open: true,
            due_in: (free_ms - 2.0) / 1e3,
        }
    }

    /// The request and the lane, while the pool runs at `load`.
    fn first_move(lanes: &[Outlook], rows: &[u32], load: f64) -> Option<(usize, usize)> {
        let mut traffic = Traffic::default();
        traffic.add_reply(0.03, 16.0);
        traffic.flow.add(Time(0), load * lanes.iter().map(|lane| lane.peak_rate).sum::<f64>());
        let requests: Vec<_> = rows.iter().map(|&rows| Batch::of(rows, rows.into(), 0.0)).collect();
        let backlog = requests.iter().map(|request| request.size).sum();
        let candidate = Planner::new(Time(0), lanes, &requests, backlog, traffic).next_move()?;
        Some((candidate.request, candidate.lane))
    }

    #[test]
    fn a_large_request_waits_for_the_fast_lane_and_a_small_one_takes_the_slow() {
        let lanes = [lane(1.0, 0.0), lane(4.0, 10.0)];
        assert_eq!(first_move(&lanes, &[31], 0.2), None);
        assert_eq!(first_move(&lanes, &[31, 4], 0.2), Some((1, 0)));
    }

    #[test]
    fn a_slow_lane_is_worth_more_as_the_load_grows() {
        let lanes = [lane(1.0, 0.0), lane(4.0, 15.0)];
        assert_eq!([0.1, 0.9].map(|load| first_move(&lanes, &[14], load)), [None, Some((0, 0))]);
    }

    #[test]
    fn a_busy_lane_is_sent_work_only_just_before_it_is_free() {
        assert_eq!(first_move(&[lane(4.0, 5.0), lane(4.0, 9.0)], &[8], 0.5), None);
        assert_eq!(first_move(&[lane(4.0, 1.0), lane(4.0, 5.0)], &[8], 0.5), Some((0, 0)));
    }

    #[test]
    fn nothing_waits_while_no_lane_is_busy() {
        assert_eq!(first_move(&[lane(0.001, 0.0), lane(0.002, 0.0)], &[64], 0.0), Some((0, 1)));
    }
}
