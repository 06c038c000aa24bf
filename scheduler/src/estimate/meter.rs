//! Divides a server's time among its models.
//!
//! On a shared GPU, the time that Triton reports for a batch includes its wait for other batches.
//! But the work on a busy GPU adds up to wall time. Where batches take turns on one GPU, the gap
//! before a reply is its batch's. Where they run side by side, the time is split evenly, and then
//! corrected by what each model costs when it has the server to itself.

use std::collections::VecDeque;

use smallvec::SmallVec;

use crate::{
    ModelId, Time,
    average::{Average, Rate},
    tuning::OVERTAKING,
};

/// One server's. Times are those at which a reply would show an event, so the path drops out.
#[derive(Debug, Default)]
pub struct Meter {
    on_the_wire: VecDeque<(Time, ModelId)>,
    models: SmallVec<[Presence; 4]>,
    /// Since the last reply, the time in which instances had to share a GPU.
    contested: f64,
    /// The part of such time that ended with one batch overtaking another.
    overtaking: Average,
    counted_to: Time,
    last_reply: (Time, ModelId),
    /// The time that our requests took, and that of all clients if theirs cost the same.
    ours: Rate,
    everyones: Rate,
}

#[derive(Debug, Default)]
struct Presence {
    model: ModelId,
    instances: u32,
    sent: u32,
    arrived: u32,
    /// These three are since its previous reply, or its arrival.
    since: Time,
    alone: f64,
    shared: f64,
    had_company_at: Time,
}

/// What a model has had since its previous reply.
#[derive(Clone, Copy, Debug)]
pub struct Gap {
    pub seconds: f64,
    pub company: Company,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Company {
    None,
    /// It was waiting when another model left the GPU, so the GPU never idled.
    Handover,
    /// It took turns with another model.
    #[default]
    Turns,
    Beside,
}

impl Presence {
    fn busy(&self) -> f64 {
        self.arrived.min(self.instances).into()
    }
}

impl Meter {
    pub fn send(&mut self, arrives: Time, model: ModelId, instances: u32) {
        match self.models.iter_mut().find(|presence| presence.model == model) {
            Some(presence) => presence.sent += 1,
            None => self.models.push(Presence { model, instances, sent: 1, ..Presence::default() }),
        }
        self.on_the_wire.push_back((arrives, model));
    }

    pub fn reply(&mut self, now: Time, sent: Time, model: ModelId, gpus: u32) -> Gap {
        while let Some((at, model)) = self.on_the_wire.pop_front_if(|(at, _)| *at <= now) {
            self.count_to(at, gpus);
            for own in self.models.iter_mut().filter(|presence| presence.model == model) {
                own.since = if own.arrived == 0 { at } else { own.since };
                own.arrived += 1;
            }
        }
        self.count_to(now, gpus);
        let index = self.models.iter().position(|own| own.model == model).expect("it was sent");
        let (since, contested) = (self.models[index].since, std::mem::take(&mut self.contested));
        let others =
            || self.models.iter().filter(|other| other.model != model && other.arrived > 0);
        if contested > 0.0 && others().next().is_some() {
            // Each of its instances may have been in line before the other.
            let in_line = now.since(since) * (f64::from(self.models[index].instances) - 0.5);
            let has_overtaken = others().any(|other| since.since(other.since) > in_line);
            self.overtaking.add(now, f64::from(u8::from(has_overtaken)), contested);
        }
        let takes_turns = gpus == 1 && self.overtaking.or(0.0) < OVERTAKING;
        let (replied_at, replier) = std::mem::replace(&mut self.last_reply, (now, model));

        let own = &mut self.models[index];
        if own.arrived > 0 {
            own.arrived -= 1;
        } else if let Some(early) = self.on_the_wire.iter().position(|&(_, of)| of == model) {
            self.on_the_wire.remove(early);
        }
        let company = match takes_turns {
            _ if own.had_company_at <= sent => Company::None,
            true if replier != model && since < replied_at => Company::Handover,
            true => Company::Turns,
            false => Company::Beside,
        };
        let gap =
            Gap { seconds: own.alone + if takes_turns { contested } else { own.shared }, company };
        *own = Presence { sent: own.sent - 1, since: now, alone: 0.0, shared: 0.0, ..*own };
        if own.sent == 0 {
            self.models.swap_remove(index);
        }
        gap
    }

    /// Gives the other models time that the last reply was given in error.
    pub fn pass_on(&mut self, seconds: f64) {
        let model = self.last_reply.1;
        let all: f64 =
            self.models.iter().filter(|other| other.model != model).map(Presence::busy).sum();
        for other in self.models.iter_mut().filter(|other| other.model != model && all > 0.0) {
            other.shared += seconds * other.busy() / all;
        }
    }

    fn count_to(&mut self, time: Time, gpus: u32) {
        let seconds = time.since(self.counted_to).max(0.0);
        self.counted_to = self.counted_to.max(time);
        let all: f64 = self.models.iter().map(Presence::busy).sum();
        for presence in self.models.iter_mut().filter(|presence| presence.arrived > 0) {
            let own = seconds * presence.busy() * (f64::from(gpus) / all).min(1.0);
            match presence.busy() == all {
                true => presence.alone += own,
                false => (presence.shared, presence.had_company_at) = (presence.shared + own, time),
            }
        }
        if self.models.iter().filter(|presence| presence.arrived > 0).count() > 1 {
            self.contested += seconds;
        }
    }

    /// The part of the metered time that was not spent waiting for other clients' work.
    pub fn own_part(&mut self, now: Time, ours: f64, everyones: f64, gpus: u32) -> f64 {
        self.ours.add(now, ours);
        self.everyones.add(now, everyones);
        (self.ours.at(now).max(gpus.into()) / self.everyones.at(now)).min(1.0)
    }
}

#[cfg(test)]
mod tests {
    use slotmap::KeyData;

    use super::*;

    /// Requests of these models arrive at 0 ms. Returns the milliseconds that each reply is given.
    fn metered(gpus: u32, replies: &[(u64, u64)]) -> Vec<f64> {
        let (mut meter, id) = (Meter::default(), |model| ModelId::from(KeyData::from_ffi(model)));
        replies.iter().for_each(|&(model, _)| meter.send(Time(0), id(model), 1));
        let each = replies
            .iter()
            .map(|&(model, ms)| meter.reply(Time(ms * 1_000_000), Time(0), id(model), gpus));
        each.map(|gap| (1e3 * gap.seconds).round()).collect()
    }

    #[test]
    fn a_wait_for_another_model_is_not_charged() {
        assert_eq!(metered(1, &[(1, 50), (2, 60), (1, 110), (2, 120)]), [50.0, 10.0, 50.0, 10.0]);
    }

    #[test]
    fn batches_that_overlap_split_their_time() {
        assert_eq!(metered(1, &[(2, 20), (2, 40), (2, 60), (1, 80)]), [20.0, 10.0, 10.0, 50.0]);
    }

    #[test]
    fn models_with_a_gpu_each_are_charged_all_their_time() {
        assert_eq!(metered(2, &[(1, 10), (2, 50)]), [10.0, 50.0]);
    }

    #[test]
    fn time_on_the_wire_is_nobodys() {
        let (mut meter, model) = (Meter::default(), ModelId::default());
        [50, 90].into_iter().for_each(|at| meter.send(Time(0).plus(at.into()), model, 1));
        let gaps = [53.0, 80.0].map(|at| meter.reply(Time(0).plus(at), Time(0), model, 1).seconds);
        assert_eq!(gaps.map(f64::round), [3.0, 0.0]);
        assert!(meter.on_the_wire.is_empty() && meter.models.is_empty());
    }
}
