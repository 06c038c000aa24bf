//! The emulated GPUs. Each is a thread that sleeps through one batch at a time, of any model.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use crate::model::Model;

/// Requests that may wait, over all models.
const MAX_QUEUE: usize = 65_536;
/// Utilisation is the busy share of about this long.
const UTILISATION_MEMORY: f64 = 2.0;

pub struct Work {
    pub model: Arc<Model>,
    pub rows: u64,
    pub elements: u64,
    pub dims: Vec<i64>,
    pub arrived: Instant,
    pub done: oneshot::Sender<()>,
}

#[derive(Default)]
pub struct Devices {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Work>,
    /// Each device's decaying sum of busy seconds, and when that was.
    busy: Vec<(f64, Instant)>,
    is_hung: bool,
    is_stopped: bool,
}

impl Devices {
    pub fn start(count: u8) -> Arc<Devices> {
        let devices = Arc::new(Devices::default());
        devices.state.lock().busy = vec![(0.0, Instant::now()); count.into()];
        for index in 0..count.into() {
            let devices = devices.clone();
            std::thread::spawn(move || devices.run(index));
        }
        devices
    }

    /// Returns false if the queue is full.
    pub fn submit(&self, work: Work) -> bool {
        let mut state = self.state.lock();
        let has_room = state.queue.len() < MAX_QUEUE;
        if has_room {
            state.queue.push_back(work);
            self.changed.notify_one();
        }
        has_room
    }

    pub fn set_hung(&self, is_hung: bool) {
        self.state.lock().is_hung = is_hung;
        self.changed.notify_all();
    }

    pub fn stop(&self) {
        self.state.lock().is_stopped = true;
        self.changed.notify_all();
    }

    pub fn pending(&self, model: &Arc<Model>) -> usize {
        self.state.lock().queue.iter().filter(|work| Arc::ptr_eq(&work.model, model)).count()
    }

    pub fn utilisation(&self) -> Vec<f64> {
        self.state
            .lock()
            .busy
            .iter()
            .map(|&(seconds, at)| (decayed(seconds, at) / UTILISATION_MEMORY).min(1.0))
            .collect()
    }

    fn run(&self, index: usize) {
        let mut free_at = Instant::now();
        while let Some(batch) = self.next_batch() {
            let Some(newest) = batch.last() else { continue };
            let (model, rows) = (&newest.model, batch.iter().map(|work| work.rows).sum());
            let took = model.batch_time(rows, batch.iter().map(|work| work.elements).sum());
            // A batch starts when the last one should have ended, so oversleeping does not add up.
            let started =
                free_at.max(newest.arrived).max(Instant::now() - Duration::from_millis(20));
            free_at = started + took;
            std::thread::sleep(free_at.saturating_duration_since(Instant::now()));
            model.record(rows, took, batch.iter().map(|work| started - work.arrived));
            let mut state = self.state.lock();
            let (seconds, at) = state.busy[index];
            state.busy[index] = (decayed(seconds, at) + took.as_secs_f64(), Instant::now());
            drop(state);
            batch.into_iter().for_each(|work| work.done.send(()).unwrap_or(()));
        }
    }

    fn next_batch(&self) -> Option<Vec<Work>> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| {
            !state.is_stopped && (state.is_hung || state.queue.is_empty())
        });
        (!state.is_stopped).then(|| take_batch(&mut state.queue))
    }
}

fn decayed(seconds: f64, at: Instant) -> f64 {
    seconds * (-at.elapsed().as_secs_f64() / UTILISATION_MEMORY).exp()
}

/// The oldest request, and those of its model behind it while they fit and have its shape.
fn take_batch(queue: &mut VecDeque<Work>) -> Vec<Work> {
    // Like Triton, it drops requests that were cancelled while they waited.
    queue.retain(|work| !work.done.is_closed());
    let Some(first) = queue.pop_front() else { return Vec::new() };
    let (mut rows, mut batch) = (first.rows, vec![first]);
    let mut position = 0;
    while let Some(work) = queue.get(position) {
        if !Arc::ptr_eq(&work.model, &batch[0].model) {
            position += 1;
            continue;
        }
        rows += work.rows;
        if work.dims != batch[0].dims || rows > work.model.spec.max_batch.into() {
            break;
        }
        batch.extend(queue.remove(position));
    }
    batch
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Profile, model::specs};

    #[test]
    fn a_batch_holds_one_model_and_one_shape_up_to_the_limit() {
        let [echo, other] = [1, 2]
            .map(|version| Arc::new(Model::new(specs().pop().unwrap(), version, Profile::T4)));
        let mut waiting = Vec::new();
        let requests =
            [(&echo, 30, 4), (&other, 1, 4), (&echo, 30, 4), (&echo, 5, 4), (&echo, 6, 9)];
        let mut queue = VecDeque::from(requests.map(|(model, rows, dim)| {
            let (done, receiver) = oneshot::channel();
            waiting.push(receiver);
            Work {
                model: model.clone(),
                rows,
                elements: 1,
                dims: vec![dim],
                arrived: Instant::now(),
                done,
            }
        }));
        let batches: Vec<Vec<u64>> =
            (0..4).map(|_| take_batch(&mut queue).iter().map(|work| work.rows).collect()).collect();
        assert_eq!(batches, [vec![30, 30], vec![1], vec![5], vec![6]]);
    }
}
