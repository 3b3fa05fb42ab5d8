//! Collecting what the kernel has to tell: asynchronous events, wake-ups and rdma_cm's steps.

use super::bindings::*;
use super::context::Context;
use super::{Endpoint, Verbs, either};
use crate::base::error::Status;
use crate::device::{Cq, Event};
use rustix::event::{Timespec, epoll};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

impl Verbs {
    #[cold]
    pub(super) fn note_failed_poll(&mut self, cq: Cq) {
        let owner = self.cqs[cq.0 as usize].context();
        let adapter = self.contexts.iter().position(|each| each.context.raw() == owner).expect("it was made on one");
        if !self
            .events
            .iter()
            .any(|event| matches!(event, Event::AdapterFailed { adapter: other, .. } if *other == adapter))
        {
            let cause = format!("a completion queue of {} cannot be polled", self.adapters[adapter].name);
            self.events.push_back(Event::AdapterFailed { adapter, cause: Status::System.because(cause) });
        }
    }

    pub(super) fn collect_events(&mut self) {
        let mut ready = [MaybeUninit::uninit()];
        if epoll::wait(&self.epoll, &mut ready, Some(&Timespec::default())).is_ok_and(|(ready, _)| ready.is_empty()) {
            return;
        }
        let _ = rustix::io::read(&self.waker, &mut [0u8; 8]);
        for (adapter, context) in self.contexts.iter().enumerate() {
            context.dismiss_completion_events();
            let (name, mut has_stirred) = (&self.adapters[adapter].name, false);
            while let Some(event) = context.next_async_event(adapter, name) {
                has_stirred = true;
                let Some(Event::PortChanged { port: number, is_up }) = event else {
                    self.events.extend(event);
                    continue;
                };
                let is_meant =
                    |&at: &usize| usize::from(self.ports[at].adapter) == adapter && self.wirings[at].number == number;
                self.events.extend(
                    (0..self.ports.len()).filter(is_meant).map(|at| Event::PortChanged { port: at as u8, is_up }),
                );
            }
            for (at, port) in self.ports.iter_mut().enumerate() {
                if !has_stirred || usize::from(port.adapter) != adapter {
                    continue;
                }
                let number = self.wirings[at].number;
                if context.find_gids_again(name, number, &mut port.gids)
                    && let Endpoint::Ud(ud) = &mut self.endpoints[at]
                {
                    ud.forget_neighbours();
                }
                if let Some(lid) = context.active_lid(number).filter(|&lid| lid != port.lid) {
                    port.lid = lid;
                    self.events.push_back(Event::Readdressed { port: at as u8 });
                }
            }
        }
        self.endpoints.iter_mut().for_each(|endpoint| either!(endpoint, attend()));
        if let Some(manager) = &mut self.manager {
            manager.attend(|event| self.events.push_back(event));
        }
    }
}

impl Context {
    /// They have done their job by waking a thread.
    fn dismiss_completion_events(&self) {
        let mut cq = null_mut();
        // SAFETY: the channel is open, and each event is acknowledged on the queue that it names.
        unsafe {
            while (self.calls.ibv_get_cq_event)(self.channel.raw(), &mut cq, &mut null_mut()) == 0 {
                (self.calls.ibv_ack_cq_events)(cq, 1);
            }
        }
    }

    /// The inner `None` is an event that needs nothing done. A port is given by its number on the adapter.
    fn next_async_event(&self, adapter: usize, name: &str) -> Option<Option<Event>> {
        let mut event = ibv_async_event::default();
        let failed = |what: &str| Status::System.because(format!("{name} reports {what}"));
        // SAFETY: the context is open, the kind says what the element is, and that lives until it is acknowledged.
        unsafe {
            ((self.calls.ibv_get_async_event)(self.context.raw(), &mut event) == 0).then_some(())?;
            let of_qp =
                |what| Some(Event::QpFailed { adapter, number: (*event.element.qp).qp_num, cause: failed(what) });
            let of_adapter = |what| Some(Event::AdapterFailed { adapter, cause: failed(what) });
            let meaning = match event.event_type {
                IBV_EVENT_QP_FATAL => of_qp("a fatal error of the queue pair"),
                IBV_EVENT_QP_REQ_ERR => of_qp("an invalid request from it"),
                IBV_EVENT_QP_ACCESS_ERR => of_qp("an access of it outside any registration"),
                IBV_EVENT_CQ_ERR => of_adapter("an error of a completion queue"),
                IBV_EVENT_DEVICE_FATAL => of_adapter("a fatal error"),
                kind @ (IBV_EVENT_PORT_ERR | IBV_EVENT_PORT_ACTIVE) => Some(Event::PortChanged {
                    port: event.element.port_num as u8,
                    is_up: kind == IBV_EVENT_PORT_ACTIVE,
                }),
                other => {
                    log::debug!("{name} reports event {other}");
                    None
                }
            };
            (self.calls.ibv_ack_async_event)(&mut event);
            Some(meaning)
        }
    }
}
