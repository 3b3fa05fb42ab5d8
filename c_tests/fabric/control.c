/* fi_getinfo(3), fi_domain(3), fi_av(3), fi_eq(3), and the parts of fi_endpoint(3) that move no data. */
#include "end.h"

#define REFUSED(change)                                                        \
    do {                                                                       \
        struct fi_info *hints = new_hints(), *info;                            \
        change;                                                                \
        if (get_info(hints, &info) != -FI_ENODATA) FAIL("%s is met", #change); \
        fi_freeinfo(hints);                                                    \
    } while (0)

TEST(hints_that_cannot_be_met_are_declined) {
    uint64_t caps[] = {FI_ATOMIC,  FI_COLLECTIVE, FI_HMEM,  FI_MULTICAST, FI_SOURCE,
                       FI_TRIGGER, FI_RMA_EVENT,  FI_FENCE, FI_SHARED_AV, FI_NAMED_RX_CTX};
    for (size_t at = 0; at < COUNT(caps); at++) REFUSED(hints->caps = FI_MSG | caps[at]);
    REFUSED(hints->ep_attr->type = FI_EP_MSG);
    REFUSED(hints->ep_attr->type = FI_EP_DGRAM);
    REFUSED(hints->addr_format = FI_SOCKADDR_IN);
    REFUSED(hints->ep_attr->max_order_waw_size = 8);
    REFUSED(hints->ep_attr->tx_ctx_cnt = FI_SHARED_CONTEXT);
    REFUSED(hints->tx_attr->msg_order = FI_ORDER_WAW);
    REFUSED(hints->tx_attr->op_flags = FI_COMMIT_COMPLETE);
    REFUSED(hints->tx_attr->inject_size = MIB);
    REFUSED(hints->tx_attr->iov_limit = 1000);
    REFUSED(hints->tx_attr->rma_iov_limit = 2);
    REFUSED((hints->caps = FI_MSG, hints->tx_attr->caps = FI_RMA));
    REFUSED(hints->rx_attr->comp_order = 0x1ff);
    REFUSED(hints->domain_attr->data_progress = FI_PROGRESS_AUTO);
    REFUSED(hints->domain_attr->cq_data_size = 8);
    REFUSED(hints->domain_attr->max_ep_tx_ctx = 2);
    REFUSED(hints->domain_attr->name = strdup("mlx5_0"));
    struct fi_info *hints = new_hints(), *info;
    EQUAL(fi_getinfo(FI_VERSION(1, 17), "localhost", "7", 0, hints, &info), -FI_ENODATA);
    fi_freeinfo(hints);
}

TEST(only_the_primary_capabilities_asked_for_are_given) {
    struct fi_info *hints = new_hints(), *info;
    hints->caps = FI_TAGGED | FI_SEND, hints->domain_attr->mr_mode = FI_MR_LOCAL | PINNED, hints->mode = FI_MSG_PREFIX;
    OK(get_info(hints, &info));
    EQUAL(info->caps, FI_TAGGED | FI_SEND | FI_LOCAL_COMM | FI_REMOTE_COMM);
    CHECK(!info->next && !info->mode && !info->domain_attr->mr_mode && info->tx_attr->msg_order == FI_ORDER_SAS);
    fi_freeinfo(info), fi_freeinfo(hints);

    struct end end = open_end((struct wishes){.caps = FI_TAGGED | FI_SEND});
    size_t count;
    insert(&end, end.name);
    EQUAL(fi_inject(end.ep, "", 1, 0), -FI_EOPNOTSUPP);
    EQUAL(fi_inject_write(end.ep, "", 1, 0, 0, 0), -FI_EOPNOTSUPP);
    EQUAL(fi_trecv(end.ep, NULL, 0, NULL, ANY, 0, 0, NULL), -FI_EOPNOTSUPP);
    EQUAL(fi_compare_atomicvalid(end.ep, FI_INT32, FI_CSWAP, &count), -FI_ENOSYS);
    EQUAL(fi_scalable_ep(end.domain, end.info, &(struct fid_ep *){0}, NULL), -FI_ENOSYS);
    EQUAL(fi_cq_open(end.domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_FD}, &(struct fid_cq *){0}, NULL), -FI_ENOSYS);
    close_end(&end);
}

TEST(objects_are_bound_and_closed_in_order) {
    struct end end = open_end((struct wishes){0}), foreign = open_end((struct wishes){0});
    struct fid_ep *ep;
    OK(fi_endpoint(end.domain, end.info, &ep, NULL));
    EQUAL(fi_enable(ep), -FI_ENOAV);
    EQUAL(fi_ep_bind(ep, &foreign.av->fid, 0), -FI_EDOMAIN);
    OK(fi_ep_bind(ep, &end.av->fid, 0));
    EQUAL(fi_enable(ep), -FI_ENOCQ);
    OK(fi_ep_bind(ep, &end.cq->fid, FI_TRANSMIT | FI_RECV));
    EQUAL(fi_ep_bind(ep, &end.cq->fid, FI_RECV), -FI_EINVAL);
    EQUAL(fi_recv(ep, NULL, 0, NULL, ANY, NULL), -FI_EOPBADSTATE);
    EQUAL(fi_tinject(ep, NULL, 0, 0, 0), -FI_EOPBADSTATE);
    OK(fi_enable(ep));
    EQUAL(fi_ep_bind(ep, &end.counter->fid, FI_RECV), -FI_EOPBADSTATE);
    struct fid *busy[] = {&end.av->fid, &end.cq->fid, &end.counter->fid, &end.domain->fid};
    for (size_t at = 0; at < COUNT(busy); at++) EQUAL(fi_close(busy[at]), -FI_EBUSY);

    size_t least = 99, size = 1;
    uint64_t flags = FI_TRANSMIT | FI_DELIVERY_COMPLETE;
    OK(fi_setopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){300}, sizeof least));
    OK(fi_getopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, &(size_t){sizeof least}));
    EQUAL(least, 300);
    EQUAL(fi_getopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &least, &size), -FI_ENOPROTOOPT);
    OK(fi_control(&ep->fid, FI_SETOPSFLAG, &flags));
    flags = FI_TRANSMIT;
    OK(fi_control(&ep->fid, FI_GETOPSFLAG, &flags));
    EQUAL(flags, FI_DELIVERY_COMPLETE);
    EQUAL(fi_getname(&ep->fid, &least, &size), -FI_ETOOSMALL);
    EQUAL(size, NAME_BYTES);
    OK(fi_close(&ep->fid));
    close_end(&end), close_end(&foreign);
}

TEST(a_table_gives_the_lowest_free_index_and_names_each_failure) {
    struct end end = open_end((struct wishes){0});
    char names[3][NAME_BYTES], name[NAME_BYTES] = {0}, text[200];
    fi_addr_t addresses[3];
    int errors[3];
    size_t size = 5;
    for (size_t at = 0; at < 3; at++) memcpy(names[at], end.name, NAME_BYTES);
    names[1][20] ^= 1;
    EQUAL(fi_av_insert(end.av, names, 3, addresses, FI_SYNC_ERR, errors), 2);
    CHECK(addresses[0] == 0 && addresses[1] == FI_ADDR_NOTAVAIL && addresses[2] == 1);
    CHECK(!errors[0] && errors[1] == FI_EADDRNOTAVAIL && !errors[2]);
    OK(fi_av_lookup(end.av, 1, name, &size));
    CHECK(size == NAME_BYTES && !memcmp(name, end.name, 5) && !memcmp(name + 5, (char[20]){0}, 20));
    OK(fi_av_remove(end.av, &addresses[0], 1, 0));
    EQUAL(fi_av_lookup(end.av, 0, name, &size), -FI_EINVAL);
    EQUAL(fi_tinject(end.ep, "", 1, 0, 0), -FI_EINVAL);
    EQUAL(fi_tinject(end.ep, "", 1, 2, 0), -FI_EINVAL);
    OK(fi_tinject(end.ep, "", 1, 1, 0));
    EQUAL(insert(&end, end.name), 0);
    EQUAL(insert(&end, end.name), 2);
    size = 11;
    CHECK(!strcmp(fi_av_straddr(end.av, end.name, text, &size), "ferrule://") && size > 30);
    close_end(&end);
}

TEST(an_event_queue_carries_the_applications_events) {
    struct end end = open_end((struct wishes){0});
    struct fid_eq *eq;
    struct fi_eq_entry written = {.data = 7}, read;
    uint32_t event;
    OK(fi_eq_open(end.fabric, &(struct fi_eq_attr){.flags = FI_WRITE, .wait_obj = FI_WAIT_UNSPEC}, &eq, NULL));
    EQUAL(fi_eq_sread(eq, &event, &read, sizeof read, 1, 0), -FI_EAGAIN);
    EQUAL(fi_eq_write(eq, FI_NOTIFY, &written, sizeof written, 0), sizeof written);
    EQUAL(fi_eq_read(eq, &event, &read, sizeof read, FI_PEEK), sizeof read);
    EQUAL(fi_eq_sread(eq, &event, &read, sizeof read, -1, 0), sizeof read);
    CHECK(event == FI_NOTIFY && read.data == 7);
    EQUAL(fi_eq_read(eq, &event, &read, sizeof read, 0), -FI_EAGAIN);
    OK(fi_close(&eq->fid));
    close_end(&end);
}
