//! The messages that the broker has lately returned as unroutable, by which a publish knows its own.

use std::collections::VecDeque;
use std::hash::Hasher;

use fnv::FnvHasher;

/// Several times as many as a publisher has in flight.
const KEPT: usize = 16_384;

/// A returned message. Its headers are left out, since the broker may change them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Returned {
    route: u64,
    /// On a headers exchange, messages with one route can fare differently.
    body: u64,
}

#[derive(Debug, Default)]
pub(super) struct Returns {
    total: usize,
    latest: VecDeque<Returned>,
}

impl Returned {
    /// Before any of its body.
    pub(super) fn by(exchange: &[u8], routing_key: &[u8]) -> Self {
        let (mut route, body) = (FnvHasher::default(), FnvHasher::default().finish());
        for part in [exchange, b"\0", routing_key] {
            route.write(part);
        }
        let route = route.finish();
        Self { route, body }
    }

    /// With this much more of its body. How the body is cut into parts makes no difference.
    pub(super) fn with(self, part: &[u8]) -> Self {
        let mut body = FnvHasher::with_key(self.body);
        body.write(part);
        let body = body.finish();
        Self { body, ..self }
    }
}

impl Returns {
    pub(super) fn total(&self) -> usize {
        self.total
    }

    pub(super) fn add(&mut self, returned: Returned) {
        self.total = self.total.wrapping_add(1);
        if self.latest.len() == KEPT {
            self.latest.pop_front();
        }
        self.latest.push_back(returned);
    }

    /// Whether this message has come back since the total was `mark`. `None` if too many have to tell.
    ///
    /// The broker sends a return before the confirm, so `false` after a confirm is certain.
    pub(super) fn has(&self, mark: usize, route: (&str, &str), body: &[u8]) -> Option<bool> {
        let since = self.total.wrapping_sub(mark);
        if since == 0 {
            return Some(false);
        }
        let wanted = Returned::by(route.0.as_bytes(), route.1.as_bytes());
        let recent = self.latest.iter().rev().take(since);
        let mut same_route = recent.filter(|it| it.route == wanted.route).peekable();
        let wanted = same_route.peek().map(|_| wanted.with(body));
        let is_there = same_route.any(|it| Some(*it) == wanted);
        (is_there || since <= self.latest.len()).then_some(is_there)
    }
}
