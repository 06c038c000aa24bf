//! A modelled Triton. Each model has a queue and a dynamic batcher. An instance takes a batch as
//! soon as it is free, and then waits for its turn on the GPU to which it is pinned.

use std::collections::{HashMap, VecDeque};

use rand::{RngExt, rngs::SmallRng};
use tidegate_scheduler::{Batches, Outcome, PermitId, Statistics, Time};

use super::{Change, Model, Poison, Server};

#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// `None` for traffic that bypasses the scheduler.
    pub permit: Option<PermitId>,
    pub model: usize,
    pub rows: u32,
    /// Only equal widths merge.
    pub width: u32,
    pub priority: u64,
    /// Its sequence, its number in that, and whether it is the last.
    pub step: Option<(u64, u32, bool)>,
    pub poison: Option<Poison>,
    pub arrived: Time,
}

#[derive(Debug)]
pub struct Batch {
    pub work: Vec<Work>,
    pub gpu_seconds: f64,
    pub began: Time,
    left: f64,
}

/// What happens inside the server at a later time.
#[derive(Clone, Copy, Debug)]
pub enum Inner {
    Look,
    GpuIsFree(usize),
    InstanceIsDone(usize),
}

pub enum Effect {
    After(f64, Inner),
    Ran(Batch),
    Reply(Work, Outcome),
    Poisoned(Poison),
}

struct Instance {
    model: usize,
    gpu: usize,
    batch: Option<Batch>,
}

pub struct Triton<'a> {
    pub spec: Server,
    pub fault: Option<Change>,
    /// Counts crashes, so that what was under way before one is ignored.
    pub life: u32,
    pub statistics: Vec<Statistics>,
    pub effects: VecDeque<Effect>,
    models: &'a [Model],
    queues: Vec<VecDeque<Work>>,
    instances: Vec<Instance>,
    /// For each GPU, the instances that want it. The first has it.
    turns: Vec<VecDeque<usize>>,
    /// The step that each open sequence must send next.
    sequences: HashMap<u64, u32>,
}

impl<'a> Triton<'a> {
    pub fn new(spec: Server, models: &'a [Model]) -> Triton<'a> {
        let (mut instances, mut gpus) = (Vec::new(), spec.gpus as usize);
        for (model, settings) in models.iter().enumerate() {
            for index in 0..(settings.instances * spec.gpus) as usize {
                // A core stands in as one more GPU.
                gpus += usize::from(settings.on_cpu);
                let gpu = if settings.on_cpu { gpus - 1 } else { index % spec.gpus as usize };
                instances.push(Instance { model, gpu, batch: None });
            }
        }
        Triton {
            spec,
            fault: None,
            life: 0,
            statistics: vec![Statistics::default(); models.len()],
            effects: VecDeque::new(),
            models,
            queues: vec![VecDeque::new(); models.len()],
            instances,
            turns: vec![VecDeque::new(); gpus],
            sequences: HashMap::new(),
        }
    }

    pub fn crash(&mut self) {
        *self = Triton {
            fault: Some(Change::Crash),
            life: self.life + 1,
            ..Triton::new(self.spec, self.models)
        };
    }

    fn failure(&self) -> Option<Outcome> {
        match self.fault? {
            Change::Crash => Some(Outcome::Unreachable),
            Change::FailFast => Some(Outcome::Failed),
            Change::BreakGpu => Some(Outcome::Fatal),
            _ => None,
        }
    }

    pub fn accept(&mut self, now: Time, work: Work) {
        if let Some(outcome) = self.failure().or_else(|| self.follow_sequence(&work)) {
            return self.effects.push_back(Effect::Reply(work, outcome));
        }
        let queue = &mut self.queues[work.model];
        let place = queue.partition_point(|other| other.priority <= work.priority);
        queue.insert(place, Work { arrived: now, ..work });
        self.look(now);
    }

    fn follow_sequence(&mut self, work: &Work) -> Option<Outcome> {
        let (sequence, number, is_last) = work.step?;
        match self.sequences.remove(&sequence) {
            None if number > 0 => return Some(Outcome::Invalid),
            // A step that was given up leaves a gap.
            next => assert!(number == 0 || next <= Some(number), "a step was overtaken"),
        }
        self.sequences.extend((!is_last).then_some((sequence, number + 1)));
        None
    }

    pub fn handle(&mut self, now: Time, inner: Inner, random: &mut SmallRng) {
        match inner {
            Inner::Look => self.look(now),
            Inner::GpuIsFree(gpu) => {
                let index = self.turns[gpu].pop_front().expect("the GPU was in use");
                match self.instances[index].batch.as_ref().is_some_and(|batch| batch.left > 0.0) {
                    true => self.turns[gpu].push_back(index),
                    false => {
                        let overhead =
                            self.spec.overhead_ms / 1e3 * random.random_range(0.75..1.25);
                        self.effects
                            .push_back(Effect::After(overhead, Inner::InstanceIsDone(index)));
                    }
                }
                self.use_gpu(gpu);
            }
            Inner::InstanceIsDone(index) => {
                let batch = self.instances[index].batch.take().expect("the instance was busy");
                self.conclude(now, batch);
                self.look(now);
            }
        }
    }

    /// Gives free instances their batches.
    fn look(&mut self, now: Time) {
        if matches!(self.fault, Some(Change::Freeze | Change::HangGpu)) {
            return;
        }
        loop {
            let free = (0..self.instances.len()).filter(|&index| {
                let Instance { model, batch, .. } = &self.instances[index];
                batch.is_none() && self.due(*model).is_some_and(|(at, _)| at <= now)
            });
            let Some(index) = free.min_by_key(|&index| self.turns[self.instances[index].gpu].len())
            else {
                break;
            };
            let Instance { model, gpu, .. } = self.instances[index];
            let count = self.due(model).map_or(0, |(_, count)| count);
            let work: Vec<_> = self.queues[model].drain(..count).collect();
            if let Some(poison) = work.iter().find_map(|work| work.poison) {
                self.effects.push_back(Effect::Poisoned(poison));
            }
            let size = work.iter().map(|work| work.rows * work.width).sum();
            let gpu_seconds = self.models[model].seconds(size) / self.spec.speed;
            self.instances[index].batch =
                Some(Batch { work, gpu_seconds, began: now, left: gpu_seconds });
            self.turns[gpu].push_back(index);
            if self.turns[gpu].len() == 1 {
                self.use_gpu(gpu);
            }
        }
        let held = (0..self.models.len()).filter_map(|model| Some(self.due(model)?.0));
        if let Some(at) = held.filter(|&at| at > now).min() {
            self.effects.push_back(Effect::After(at.since(now) + 1e-9, Inner::Look));
        }
    }

    /// When the model's next batch may start, and how many requests it has.
    fn due(&self, index: usize) -> Option<(Time, usize)> {
        let (model, queue) = (&self.models[index], &self.queues[index]);
        let (first, Some(delay_ms)) = (queue.front()?, model.delay_ms) else {
            return Some((Time(0), 1));
        };
        let (mut rows, mut preferred) = (0, None);
        for (count, work) in queue.iter().enumerate() {
            let repeats = |other: &Work| work.step.zip(other.step).is_some_and(|(a, b)| a.0 == b.0);
            let is_apart = work.width != first.width
                || work.step.is_some() && queue.iter().take(count).any(repeats);
            if count > 0 && (is_apart || rows + work.rows > model.max_batch) {
                return Some((Time(0), preferred.unwrap_or(count)));
            }
            rows += work.rows;
            if rows >= model.max_batch || model.preferred.contains(&rows) {
                preferred = Some(count + 1);
            }
        }
        Some(
            preferred.map_or((first.arrived.plus(delay_ms / 1e3), queue.len()), |count| {
                (Time(0), count)
            }),
        )
    }

    fn use_gpu(&mut self, gpu: usize) {
        if let Some(batch) =
            self.turns[gpu].front().and_then(|&index| self.instances[index].batch.as_mut())
        {
            let seconds = batch.left.min(self.spec.slice_ms.map_or(f64::MAX, |ms| ms / 1e3));
            batch.left -= seconds;
            self.effects.push_back(Effect::After(seconds, Inner::GpuIsFree(gpu)));
        }
    }

    /// As in Triton, a batch's time includes its wait for the GPU.
    fn conclude(&mut self, now: Time, batch: Batch) {
        let outcome = self.failure();
        self.effects.extend(
            batch.work.iter().map(|&work| Effect::Reply(work, outcome.unwrap_or(Outcome::Served))),
        );
        if outcome.is_none() {
            let statistics = &mut self.statistics[batch.work[0].model];
            let rows = batch.work.iter().map(|work| u64::from(work.rows)).sum();
            let seconds = self.spec.overstates * now.since(batch.began);
            statistics.batches.push(Batches { rows, count: 1, seconds });
            statistics.requests += batch.work.len() as u64;
            statistics.request_seconds +=
                batch.work.iter().map(|work| now.since(work.arrived)).sum::<f64>();
            self.effects.push_back(Effect::Ran(batch));
        }
    }
}
