//! Delays from the `backoff` crate.

use std::any::Any;
use std::time::Duration;

use backoff::ExponentialBackoff;
use dlx_retry_syntax::limits::{MAX_DELAYS, MAX_RETRIES};

use crate::model::{Backoff, Error, Policy};

impl Policy {
    /// A policy with the delays of a [`backoff::backoff::Backoff`].
    ///
    /// Retries end where the source ends. For an [`ExponentialBackoff`] that is when the delays
    /// add up to its `max_elapsed_time`, and its `randomization_factor` becomes
    /// [`jitter`](Self::jitter). An endless source gives one retry for each delay until they stop
    /// changing; follow it with [`retries`](Self::retries) for more.
    ///
    /// The delays name queues, so they must be the same on every start. Any other source that is
    /// random is refused.
    ///
    /// ```
    /// use dlx_retry::Policy;
    ///
    /// let policy = Policy::from_backoff(backoff::ExponentialBackoff::default())?.retries(8);
    /// # Ok::<(), dlx_retry::Error>(())
    /// ```
    pub fn from_backoff<B: backoff::backoff::Backoff + 'static>(
        mut source: B,
    ) -> Result<Self, Error> {
        let (mut jitter, mut budget) = (0.0, None);
        if let Some(exponential) = exponential(&mut source) {
            jitter = std::mem::take(&mut exponential.randomization_factor);
            // Its own limit reads the clock, and no time passes while we draw the delays.
            budget = exponential.max_elapsed_time.take();
        }
        let mut delays = draw(&mut source, budget);
        if delays != draw(&mut source, budget) {
            return Err(Error::invalid(
                "this backoff gives other delays each time; turn its randomisation off and use `Policy::jitter`",
            ));
        }
        let drawn = delays.len();
        while matches!(delays[..], [.., before, last] if before == last) {
            delays.pop();
        }
        let retries = if drawn > MAX_RETRIES as usize {
            delays.len()
        } else {
            drawn
        };
        let mut policy = Self::default().jitter(jitter).retries(retries as u32);
        if !delays.is_empty() {
            policy = policy.backoff(Backoff::new(delays.into_iter().take(MAX_DELAYS + 1)));
        }
        policy.check().map(|()| policy)
    }
}

fn exponential(source: &mut dyn Any) -> Option<&mut ExponentialBackoff> {
    if source.is::<Box<ExponentialBackoff>>() {
        return source.downcast_mut::<Box<_>>().map(Box::as_mut);
    }
    source.downcast_mut()
}

fn draw(source: &mut impl backoff::backoff::Backoff, budget: Option<Duration>) -> Vec<Duration> {
    source.reset();
    let mut elapsed = Duration::ZERO;
    std::iter::from_fn(|| source.next_backoff())
        // With no randomisation, the crate still adds up to a nanosecond at random.
        .map(|delay| ((delay.as_secs_f64() * 1e6).round() / 1e3).ceil().max(1.0))
        .map(|millis| Duration::from_millis(millis as u64))
        .take_while(|delay| {
            elapsed = elapsed.saturating_add(*delay);
            budget.is_none_or(|budget| elapsed <= budget)
        })
        .take(MAX_RETRIES as usize + 1)
        .collect()
}

#[cfg(test)]
mod tests {
    use backoff::ExponentialBackoffBuilder;
    use backoff::backoff::{Constant, Stop};

    use super::*;

    #[test]
    fn an_exponential_backoff_gives_the_same_delays_on_every_start() {
        let policy = Policy::from_backoff(ExponentialBackoff::default()).unwrap();
        assert!(
            policy
                .backoff
                .to_string()
                .starts_with("500ms,750ms,1s125ms,")
        );
        assert!(policy.backoff.to_string().ends_with(",1m"));
        assert_eq!((policy.retry_limit(), policy.jitter), (24, 0.5));
        assert_eq!(
            Policy::from_backoff(Box::new(ExponentialBackoff::default())),
            Ok(policy)
        );
    }

    #[test]
    fn retries_end_where_the_source_ends_or_stops_changing() {
        let endless = ExponentialBackoffBuilder::new()
            .with_initial_interval(Duration::from_secs(1))
            .with_multiplier(2.0)
            .with_max_interval(Duration::from_secs(4))
            .with_max_elapsed_time(None)
            .build();
        let policy = Policy::from_backoff(endless).unwrap();
        assert_eq!(
            (policy.backoff.to_string(), policy.retry_limit()),
            ("1s,2s,4s".into(), 3)
        );
        let constant = Policy::from_backoff(Constant::new(Duration::from_secs(7))).unwrap();
        assert_eq!(
            (constant.backoff.to_string(), constant.retry_limit()),
            ("7s".into(), 1)
        );
        assert_eq!(Policy::from_backoff(Stop {}).unwrap().retry_limit(), 0);
    }

    #[test]
    fn a_random_source_is_refused() {
        let hidden: Box<dyn backoff::backoff::Backoff> = Box::new(ExponentialBackoff::default());
        let error = Policy::from_backoff(hidden).unwrap_err();
        assert!(
            error.to_string().contains("other delays each time"),
            "{error}"
        );
    }
}
