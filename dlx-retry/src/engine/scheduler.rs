//! Whose turn it is to run, among one consumer's deliveries.
//!
//! They start in the order that they arrived, and one at a time: the next starts once the last has
//! reached the inner service.

use std::collections::VecDeque;
use std::task::Waker;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Ordinary,
    /// Only the first of these stands in line, which leaves most slots to ordinary deliveries.
    Spare,
    /// It runs while no other handler of this consumer does.
    Exclusive,
}

/// What one delivery holds of the scheduler. It must be given back with [`Scheduler::leave`].
#[derive(Debug, Default)]
pub(crate) struct Place {
    /// Its number, while it waits.
    number: Option<u64>,
    is_starting: bool,
    has_slot: bool,
    is_exclusive: bool,
    /// From its start until it is settled or stuck, which outlasts its slot.
    is_busy: bool,
}

#[derive(Debug)]
struct Waiting {
    number: u64,
    is_exclusive: bool,
    waker: Option<Waker>,
}

#[derive(Debug, Default)]
pub(crate) struct Scheduler {
    slots: usize,
    running: usize,
    busy: usize,
    one_is_starting: bool,
    one_is_exclusive: bool,
    /// While this is set nothing starts, so that a suspect can run alone.
    pub(crate) is_held_back: bool,
    next_number: u64,
    line: VecDeque<Waiting>,
    spare: VecDeque<Waiting>,
    /// The first spare delivery goes ahead of the numbers from this one on.
    spare_turn: u64,
}

impl Place {
    pub(super) fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub(super) fn has_slot(&self) -> bool {
        self.has_slot
    }
}

impl Scheduler {
    pub(super) fn new(slots: usize) -> Self {
        Self {
            slots,
            ..Self::default()
        }
    }

    /// Whether nothing is running or being settled.
    pub(crate) fn is_idle(&self) -> bool {
        self.busy == 0
    }

    /// How many have yet to reach the inner service.
    pub(crate) fn waiting(&self) -> usize {
        self.line.len() + self.spare.len() + usize::from(self.one_is_starting)
    }

    pub(crate) fn join(&mut self, place: &mut Place, lane: Lane) {
        let number = self.next_number;
        self.next_number += 1;
        place.number = Some(number);
        let waiting = Waiting {
            number,
            is_exclusive: lane == Lane::Exclusive,
            waker: None,
        };
        match lane {
            Lane::Spare if self.spare.is_empty() => {
                self.spare_turn = number;
                self.spare.push_back(waiting);
            }
            Lane::Spare => self.spare.push_back(waiting),
            _ => self.line.push_back(waiting),
        }
    }

    /// Gives it a slot if it is its turn. The next has its turn after [`started`](Self::started).
    pub(crate) fn try_start(&mut self, place: &mut Place) -> bool {
        let Some(next) = self.next().filter(|next| Some(next.number) == place.number) else {
            return false;
        };
        place.is_exclusive = next.is_exclusive;
        self.step_out(place);
        self.take_slot(place);
        (place.is_starting, self.one_is_starting) = (true, true);
        self.one_is_exclusive = place.is_exclusive;
        true
    }

    /// Gives it a slot out of turn, for when all others are held back.
    pub(crate) fn take_slot(&mut self, place: &mut Place) {
        self.running += 1;
        place.has_slot = true;
        self.count_as_busy(place);
    }

    pub(super) fn count_as_busy(&mut self, place: &mut Place) {
        self.busy += usize::from(!std::mem::replace(&mut place.is_busy, true));
    }

    pub(crate) fn wake_when_due(&mut self, place: &Place, waker: &Waker) {
        for line in [&mut self.line, &mut self.spare] {
            if let Some(index) = index_in(line, place) {
                line[index].waker = Some(waker.clone());
            }
        }
    }

    pub(crate) fn started(&mut self, place: &mut Place) {
        self.one_is_starting &= !std::mem::take(&mut place.is_starting);
    }

    pub(super) fn free_slot(&mut self, place: &mut Place) {
        self.started(place);
        self.running -= usize::from(std::mem::take(&mut place.has_slot));
        self.one_is_exclusive &= !std::mem::take(&mut place.is_exclusive);
    }

    pub(crate) fn leave(&mut self, place: &mut Place) {
        self.step_out(place);
        self.free_slot(place);
        self.busy -= usize::from(std::mem::take(&mut place.is_busy));
    }

    pub(super) fn take_waker(&mut self) -> Option<Waker> {
        self.next()?.waker.take()
    }

    pub(super) fn take_all_wakers(&mut self) -> Vec<Waker> {
        let all = self.line.iter_mut().chain(&mut self.spare);
        all.filter_map(|waiting| waiting.waker.take()).collect()
    }

    /// The one that may start now.
    fn next(&mut self) -> Option<&mut Waiting> {
        let is_full = self.running >= self.slots || self.one_is_exclusive;
        if is_full || self.one_is_starting || self.is_held_back {
            return None;
        }
        let next = match (self.line.front_mut(), self.spare.front_mut()) {
            (Some(first), Some(_)) if first.number < self.spare_turn => first,
            (first, spare) => spare.or(first)?,
        };
        (!next.is_exclusive || self.running == 0).then_some(next)
    }

    fn step_out(&mut self, place: &mut Place) {
        if let Some(index) = index_in(&self.line, place) {
            self.line.remove(index);
        } else if let Some(index) = index_in(&self.spare, place) {
            self.spare.remove(index);
            self.spare_turn = self.next_number;
        }
        place.number = None;
    }
}

fn index_in(line: &VecDeque<Waiting>, place: &Place) -> Option<usize> {
    let found = line.binary_search_by_key(&place.number?, |waiting| waiting.number);
    found.ok()
}

#[cfg(test)]
mod tests {
    use super::Lane::*;
    use super::*;

    fn join(scheduler: &mut Scheduler, lanes: &[Lane]) -> Vec<Place> {
        let join = |lane: &Lane| {
            let mut place = Place::default();
            scheduler.join(&mut place, *lane);
            place
        };
        lanes.iter().map(join).collect()
    }

    /// Asks for each, the last first, until none can start. Gives those that did, in order.
    fn start(scheduler: &mut Scheduler, places: &mut [Place]) -> Vec<usize> {
        let mut started = Vec::new();
        while let Some(index) = (0..places.len()).rfind(|at| scheduler.try_start(&mut places[*at]))
        {
            scheduler.started(&mut places[index]);
            started.push(index);
        }
        started
    }

    #[test]
    fn deliveries_start_in_order_and_within_the_slots_whoever_asks_first() {
        let mut scheduler = Scheduler::new(2);
        let mut places = join(&mut scheduler, &[Ordinary; 4]);
        assert_eq!(start(&mut scheduler, &mut places), [0, 1]);
        scheduler.leave(&mut places[2]);
        scheduler.free_slot(&mut places[1]);
        assert_eq!(start(&mut scheduler, &mut places), [3]);
    }

    #[test]
    fn spare_deliveries_take_one_place_in_line_between_them() {
        let mut scheduler = Scheduler::new(9);
        let mut places = join(
            &mut scheduler,
            &[Ordinary, Spare, Spare, Ordinary, Ordinary],
        );
        assert_eq!(start(&mut scheduler, &mut places), [0, 1, 3, 4, 2]);
    }

    #[test]
    fn an_exclusive_delivery_runs_between_the_others() {
        let mut scheduler = Scheduler::new(9);
        let mut places = join(&mut scheduler, &[Ordinary, Exclusive, Ordinary]);
        for index in 0..3 {
            assert_eq!(start(&mut scheduler, &mut places), [index]);
            scheduler.leave(&mut places[index]);
        }
        assert!(scheduler.is_idle());
    }
}
