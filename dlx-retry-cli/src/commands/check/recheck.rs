//! The look that follows `--fix`.
//!
//! If someone changed a policy at the same time, the broker may have left theirs or ours unapplied.
//! Whoever has it apply them all last, with no other change under way, leaves every one in force.

use crate::audit::Audit;
use crate::exit::Outcome;
use crate::management::Policy;

/// How often the policies are applied again, while others keep changing them.
const REPEATS: usize = 5;

/// Gives what the last `look` found. `before` is the vhost's policies before `ours` were set.
pub(super) fn until_undisturbed(
    ours: &[&Policy],
    mut before: Vec<Policy>,
    mut look: impl FnMut() -> Outcome<(Audit, Vec<Policy>)>,
    mut apply_all_again: impl FnMut() -> Outcome,
) -> Outcome<Audit> {
    let is_theirs = |policy: &Policy| ours.iter().all(|it| it.name != policy.name);
    before.retain(is_theirs);
    for _ in 0..REPEATS {
        let (audit, mut now) = look()?;
        now.retain(is_theirs);
        let unchanged = now.len() == before.len() && now.iter().all(|it| before.contains(it));
        if unchanged && audit.shields.is_empty() && !audit.is_out_of_step {
            return Ok(audit);
        }
        apply_all_again()?;
        before = now;
    }
    Ok(look()?.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policies(listed: &[(&str, f64)]) -> Vec<Policy> {
        let policy = |&(name, priority): &(&str, f64)| Policy {
            name: name.into(),
            priority,
            ..Policy::default()
        };
        listed.iter().map(policy).collect()
    }

    /// Each list is what one look sees, and the first is from before the fix.
    fn repeats(lists: &[&[(&str, f64)]]) -> usize {
        let mut lists = lists.iter().map(|listed| policies(listed));
        let (before, mut repeats) = (lists.next().unwrap(), 0);
        let look = || Ok((Audit::default(), lists.next().unwrap()));
        let again = || {
            repeats += 1;
            Ok(())
        };
        let ours = policies(&[("ours", 1.0)]);
        assert!(until_undisturbed(&[&ours[0]], before, look, again).is_ok());
        assert_eq!(lists.next(), None);
        repeats
    }

    #[test]
    fn policies_are_applied_again_only_after_someone_elses_change() {
        let (a, b, ours) = (("a", 1.0), ("b", 1.0), ("ours", 1.0));
        assert_eq!(repeats(&[&[a, b], &[ours, b, a]]), 0);
        assert_eq!(repeats(&[&[a], &[a, b, ours], &[a, b, ours]]), 1);
        assert_eq!(repeats(&[&[a, b], &[a, ours], &[a, ours]]), 1);
        assert_eq!(repeats(&[&[a], &[("a", 2.0)], &[("a", 2.0)]]), 1);
    }

    #[test]
    fn it_ends_while_others_keep_changing_policies() {
        let (a, b): (&[_], &[_]) = (&[("a", 1.0)], &[("b", 1.0)]);
        assert_eq!(repeats(&[a, b, a, b, a, b, a]), REPEATS);
    }
}
