//! The function through which each user hears that its tagged requests have ended.

use crate::tagged::{Notify, Report};
use crate::transport::User;

pub type Notification = (User, Notify, Report);
/// It gets many notifications in one call, as an indirect call can cost more than a match.
pub type Notifier = fn(&[Notification]);

#[derive(Default)]
pub struct Notifiers {
    by_user: Vec<(User, Notifier)>,
    /// While only one user has a notifier, all notifications are that user's, and need no sorting out.
    sole: Option<Notifier>,
    /// Takes turns with the tagged engine's list, so that neither is allocated anew.
    pub spare: Vec<Notification>,
}

impl Notifiers {
    pub fn set(&mut self, user: User, notifier: Option<Notifier>) {
        self.by_user.retain(|&(owner, _)| owner != user);
        self.by_user.extend(notifier.map(|notifier| (user, notifier)));
        self.sole = if let [(_, sole)] = self.by_user[..] { Some(sole) } else { None };
    }

    #[inline(always)]
    pub fn sole(&self) -> Option<Notifier> {
        self.sole
    }

    pub fn of(&self, user: User) -> Option<Notifier> {
        self.by_user.iter().find(|&&(owner, _)| owner == user).map(|&(_, notifier)| notifier)
    }
}
