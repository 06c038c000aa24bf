use std::cell::Cell;

use slotmap::{Key, KeyData};

use super::{Charge, Limits, Tree, Wanted};
use crate::{NodeId, QueueId, Slice, TenantSpec, Time};

/// Every line that is added always has a request waiting.
#[derive(Default)]
struct Rig {
    tree: Tree,
    now: Time,
    lines: Vec<(NodeId, u64, u64)>,
}

fn queue(number: u64) -> QueueId {
    KeyData::from_ffi(number).into()
}

impl Rig {
    fn node(&mut self, weight: f64, group: Option<NodeId>) -> NodeId {
        let spec = TenantSpec { weight, ..Default::default() };
        let id = self.tree.add(Limits::new(self.now, spec, Slice::default()));
        group.inspect(|&group| self.tree.move_to(id, group));
        id
    }

    fn push(&mut self, index: usize, rank: u64) -> NodeId {
        let (tenant, caller, number) = self.lines[index];
        let caller = self.tree.caller(tenant, caller);
        self.tree.push(caller, queue(number), (0, rank), KeyData::from_ffi(index as u64).into())
    }

    fn line(&mut self, tenant: NodeId, caller: u64, queue: u64) {
        self.lines.push((tenant, caller, queue));
        self.push(self.lines.len() - 1, 1);
    }

    /// Offers a turn of 10 ms to each set of queues in rotation. Returns each line's turns.
    fn serve(&mut self, offers: &[&[u64]], turns: usize) -> Vec<usize> {
        let (mut served, charge) =
            (vec![0; self.lines.len()], Charge { work: 0.01, ..Default::default() });
        for offered in offers.iter().cycle().take(turns) {
            let accepts = |id, _| offered.iter().any(|&number| queue(number) == id);
            let wanted =
                Wanted { masks: [u128::MAX, 0], accepts: &accepts, uncapped_at: &Cell::default() };
            let index =
                self.tree.turn(self.now, &wanted).unwrap().request.data().as_ffi() as u32 as usize;
            let line = self.push(index, 0);
            self.tree.pull(line, (0, 0));
            self.tree.start(self.now, line, &charge, true);
            self.tree.finish(self.now, line, &charge, &charge);
            self.now = self.now.plus(0.01);
            self.tree.level(self.now);
            served[index] += 1;
        }
        served
    }
}

#[test]
fn many_members_or_callers_gain_nothing() {
    let mut rig = Rig::default();
    let (group, alone) = (rig.node(1.0, None), rig.node(2.0, None));
    for weight in [1.0, 3.0] {
        let member = rig.node(weight, Some(group));
        rig.line(member, 0, 1);
    }
    (0..4).for_each(|caller| rig.line(alone, caller, 2));
    assert_eq!(rig.serve(&[&[1, 2]], 1200), [100, 300, 200, 200, 200, 200]);
}

#[test]
fn contests_for_different_servers_keep_their_weights_and_leave_no_debt() {
    let mut rig = Rig::default();
    for (weight, queue) in [(1.0, 1), (1.0, 1), (1.0, 2), (3.0, 2)] {
        let tenant = rig.node(weight, None);
        rig.line(tenant, 0, queue);
    }
    assert_eq!(rig.serve(&[&[1], &[1], &[1], &[1], &[2]], 4000), [1600, 1600, 200, 600]);
    let together = rig.serve(&[&[1, 2]], 600);
    assert!(together[0] > 75, "{together:?}");
}

#[test]
fn a_line_whose_tenant_is_served_elsewhere_does_not_starve() {
    let mut rig = Rig::default();
    let (wide, narrow) = (rig.node(1.0, None), rig.node(1.0, None));
    [(wide, 1), (wide, 2), (narrow, 2)]
        .into_iter()
        .for_each(|(tenant, queue)| rig.line(tenant, 0, queue));
    let served = rig.serve(&[&[1], &[1], &[1], &[2]], 2000);
    assert!((15..25).contains(&served[1]), "{served:?}");
}

#[test]
fn callers_that_have_gone_are_forgotten() {
    let mut rig = Rig::default();
    let tenant = rig.node(1.0, None);
    (0..100_000).for_each(|caller| _ = rig.tree.caller(tenant, caller));
    assert!(rig.tree.nodes.len() < 2000);
}
