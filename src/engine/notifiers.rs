//! The function through which each user hears that its tagged requests have ended.

use crate::tagged::{Notify, Report};
use crate::transport::User;

pub type Notification = (User, Notify, Report);
/// It gets many notifications in one call, as an indirect call can cost more than a match.
pub type Notifier = fn(&[Notification]);

#[derive(Default)]
pub struct Notifiers {
    /// A user that is listed without a notifier collects its notifications itself.
    by_user: Vec<(User, Option<Notifier>)>,
    /// While only one user has a notifier, all notifications are that user's, and need no sorting out.
    sole: Option<Notifier>,
    /// Takes turns with the tagged engine's list, so that neither is allocated anew.
    pub spare: Vec<Notification>,
    /// What waits for `Engine::collect`.
    pub kept: Vec<Notification>,
}

impl Notifiers {
    pub fn set(&mut self, user: User, notifier: Option<Notifier>) {
        self.by_user.retain(|&(owner, _)| owner != user);
        self.by_user.extend(notifier.map(|notifier| (user, Some(notifier))));
        self.kept.retain(|&(owner, ..)| owner != user);
        self.sole = if let [(_, sole)] = self.by_user[..] { sole } else { None };
    }

    pub fn keep_for(&mut self, user: User) {
        self.by_user.push((user, None));
        self.sole = None;
    }

    #[inline(always)]
    pub fn sole(&self) -> Option<Notifier> {
        self.sole
    }

    /// Gives the notifier for a run of one user's notifications, or keeps them if that user collects its own.
    pub fn sort_out(&mut self, run: &[Notification]) -> Option<Notifier> {
        let &(_, notifier) = self.by_user.iter().find(|&&(owner, _)| owner == run[0].0)?;
        if notifier.is_none() {
            self.kept.extend_from_slice(run);
        }
        notifier
    }
}
