use super::*;
use crate::base::span::Span;
use crate::tagged::{Message, Notify, Owner, Pattern, Space, Started, Tag};
use crate::transport::User;
use std::cell::RefCell;
use std::time::{Duration, Instant};

thread_local! {
    /// Whose notifier was called, and for which request.
    static HEARD: RefCell<Vec<(u32, usize)>> = const { RefCell::new(Vec::new()) };
}

fn hear<const USER: u32>(ended: &[Notification]) {
    HEARD.with_borrow_mut(|heard| heard.extend(ended.iter().map(|(_, notify, _)| (USER, notify.get()))));
}

#[test]
fn each_user_hears_only_of_its_own_requests() {
    // SAFETY: one thread makes all calls.
    let (engine, _service) = unsafe { Engine::open(Settings::parse("rdma=off").unwrap()) }.unwrap();
    let to = engine.add_peer(&engine.address).unwrap();
    let tag = |name: usize| Tag::new(Space::Own, name as u64, 0);
    let post = |user: u32, name: usize| {
        let owner = Owner { notify: Notify::new(name), ..Owner::silent(User(user)) };
        let started = engine.receive(Pattern::new(tag(name), 0, 0, None), Span::EMPTY.into(), owner);
        let Ok(Started::Pending(id)) = started else { panic!("nothing has been sent") };
        id
    };
    let send = |name: usize| {
        let message = Message {
            to,
            tag: tag(name),
            data: Span::EMPTY.into(),
            is_synchronous: false,
            wants_receipt: false,
            is_blocking: false,
        };
        engine.send_tagged(message, Owner::silent(User(3))).unwrap();
    };
    let heard = |count: usize| {
        engine.block(Some(Instant::now() + Duration::from_secs(30)), |_| HEARD.with_borrow(Vec::len) >= count);
        HEARD.take()
    };
    engine.set_notifier(User(1), hear::<1>);
    engine.set_notifier(User(2), hear::<2>);
    let requests = [(1, 10), (2, 20), (2, 21), (1, 11)];
    requests.iter().for_each(|&(user, name)| _ = post(user, name));
    requests.iter().for_each(|&(_, name)| send(name));
    assert_eq!(heard(4), requests);

    // A user that leaves takes its own notifications with it, and leaves the other's.
    [post(1, 12), post(2, 22)].into_iter().for_each(|id| assert!(engine.cancel(id).unwrap()));
    engine.forsake(User(1));
    assert_eq!(heard(1), [(2, 22)]);
}
