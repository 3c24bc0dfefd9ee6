/*
 * hit_loop.py in C. That file documents the interface, and shapes.py the data.
 *
 * It keeps no table of its own: it reads the Python objects, and checks each type and bound.
 * It uses only the stable ABI, so one binary serves every Python from 3.9.
 */
#define Py_LIMITED_API 0x03090000
#include <Python.h>

#include <endian.h>
#include <errno.h>
#include <linux/netlink.h>
#include <math.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

/* The stable ABI has Py_buffer only from 3.11. It keeps this function, which new headers omit. */
extern int buffer_of(PyObject *, void **, Py_ssize_t *) __asm__("PyObject_AsWriteBuffer");

enum { BATCH = 256, TAKE_EVENTS = -1, LONGEST_WAIT = 86400 };
enum { READ_SIZE = 4096, READER = 520 };    /* as in journal.py */
enum { TID_START = 8, TID_END = 16 };       /* as in shapes.py */
enum { KERNEL_PADDING = 82 };               /* likewise */
enum { NAME = 1, GID = 4, LID = 5 };        /* AddressType */
enum { VALID = 1 };                         /* State */
enum { TID_SIZE = TID_END - TID_START, GUID_SIZE = 8, GID_SIZE = 16 };
enum { LONGEST_KEY = 80, LONGEST_REQUEST = 256, LONGEST_REPLY = 256 };

/* The fields of the tuples in shapes.py. */
enum { START, END, SHAPES, SPLIT, LAYOUT_FIELDS };
enum { KEY_START, IS_PACKED, CACHE, ENDPOINT_HITS, SLOT, REPLIES, LOOK_UP, SHAPE_FIELDS };
enum {
	UNTIL, HITS, ROWS, LEAST_ROUTE, CLOCK_OFFSET, TEMPLATES, GUIDS, LIDS, LID_MASK,
	HAS_OTHER_ROUTES, PREFIXES, HOSTS, HOSTS_UNTIL, PINNED, LEARNT, LEAST_ADDRESS, EXCEPTIONS,
	TABLES_FIELDS
};

/* routes.ROW, which is little-endian. */
struct __attribute__((packed)) row {
	char guid[GUID_SIZE];
	uint16_t template;
	uint8_t origin, state;
	uint64_t sequence, heard, learnt, expires;
};

struct span { char *data; Py_ssize_t size; };

typedef struct {
	PyObject_HEAD
	PyObject *tables, *caller_hits;
} Finder;

typedef struct {
	PyObject_HEAD
	PyObject *arguments; /* owns the objects below */
	PyObject *client_layouts, *kernel_layouts, *plain, *clients, *send_rest;
	Finder *finder;
	PyObject *page;
	double ends;
	int epoll, next, count; /* count is 0 between two batches */
	struct epoll_event batch[BATCH];
} Loop;

static PyObject *finder_type, *local_origin;
static struct { PyObject *gid, *origin, *state, *sequence, *expires, *listed; } names;

/* Reading Python objects. After a failure an exception is set, and the callers give up. */

static void release(PyObject **object) { Py_XDECREF(*object); }
#define OWNED __attribute__((cleanup(release))) PyObject *

/* The macro in 3.12's headers takes no reference, so an older Python would free None. */
static PyObject *new_none(void)
{
	Py_INCREF(Py_None);
	return Py_None;
}

static bool fail(const char *what)
{
	if (!PyErr_Occurred())
		PyErr_Format(PyExc_TypeError, "the hit loop was given a bad %s", what);
	return false;
}

static bool has_fields(PyObject *tuple, Py_ssize_t count)
{
	return (tuple && PyTuple_Size(tuple) == count) || fail("tuple");
}

static bool read_bytes(PyObject *bytes, struct span *span)
{
	return bytes && !PyBytes_AsStringAndSize(bytes, &span->data, &span->size);
}

/* The span is good until Python code runs, which may resize the object. */
static bool read_buffer(PyObject *object, struct span *span)
{
	void *data;

	if (buffer_of(object, &data, &span->size))
		return false;
	span->data = data;
	return true;
}

#define FIELD(tuple, index) PyTuple_GetItem(tuple, index)
#define INTEGER(tuple, index) PyLong_AsLongLong(FIELD(tuple, index))
#define REAL(tuple, index) PyFloat_AsDouble(FIELD(tuple, index))

static void append(struct span *to, const void *data, Py_ssize_t size)
{
	memcpy(to->data + to->size, data, size);
	to->size += size;
}

/*
 * A shape and its endpoint's tables, unpacked once for consecutive requests of that shape.
 * Close it whenever Python code has run, which may have changed the tables or moved their buffers.
 */
struct view {
	PyObject *shape, *tables, *parts; /* owned, or NULL */
	char request[LONGEST_REQUEST];    /* the one that it was opened for */
	Py_ssize_t size, start, end;      /* of that request, or 0 if it is not kept; its destination */
	PyObject *table[TABLES_FIELDS];
	struct span key_start, rows, guids, lids, prefixes[2], endpoint_hits, caller_hits;
	double until, clock_offset, hosts_until;
	long long slot, least_route, least_address, lid_mask;
	Py_ssize_t exception_count;
	bool is_packed, has_other_routes;
	int template; /* whose reply `parts` and `part` are, or -1 */
	struct span part[4];
};

static void close_view(struct view *view)
{
	Py_CLEAR(view->shape);
	Py_CLEAR(view->tables);
	Py_CLEAR(view->parts);
	view->size = 0;
}

#define VIEW(name) \
	__attribute__((cleanup(close_view))) struct view name; \
	name.shape = name.tables = name.parts = NULL, name.size = 0

/* A shape or a `ChooseShape`, as a borrowed reference, or NULL. Sets the destination's place. */
static PyObject *find_shape(struct view *view, PyObject *layouts, struct span request)
{
	OWNED length = PyLong_FromSsize_t(request.size);
	PyObject *list = length ? PyDict_GetItemWithError(layouts, length) : NULL;

	for (Py_ssize_t i = 0; list && i < PyList_Size(list); i++) {
		PyObject *layout = PyList_GetItem(list, i), *shape;

		if (!has_fields(layout, LAYOUT_FIELDS))
			return NULL;
		long long start = view->start = INTEGER(layout, START);
		long long end = view->end = INTEGER(layout, END);
		if (start < TID_END || end < start || end > request.size)
			return fail("layout"), NULL;

		OWNED key = PyBytes_FromStringAndSize(NULL, request.size - TID_SIZE - (end - start));
		if (!key)
			return NULL;
		struct span rest = { PyBytes_AsString(key), 0 };
		append(&rest, request.data, TID_START);
		append(&rest, request.data + TID_END, start - TID_END);
		append(&rest, request.data + end, request.size - end);
		if ((shape = PyDict_GetItemWithError(FIELD(layout, SHAPES), key)) || PyErr_Occurred())
			return shape;
	}
	return NULL;
}

static bool read_buffers(struct view *view, Finder *finder)
{
	return read_buffer(view->table[ROWS], &view->rows) &&
	       read_buffer(view->table[GUIDS], &view->guids) &&
	       read_buffer(view->table[LIDS], &view->lids) &&
	       read_buffer(FIELD(view->shape, ENDPOINT_HITS), &view->endpoint_hits) &&
	       read_buffer(finder->caller_hits, &view->caller_hits) &&
	       (view->lids.size == view->guids.size / GUID_SIZE * 2 || fail("index"));
}

static bool read_tables(struct view *view, Finder *finder)
{
	PyObject *shape = view->shape, *tables;

	if (!has_fields(shape, SHAPE_FIELDS) || !read_bytes(FIELD(shape, KEY_START), &view->key_start))
		return false;
	tables = view->tables = PyObject_GetItem(finder->tables, FIELD(shape, CACHE));
	if (!has_fields(tables, TABLES_FIELDS) || !has_fields(FIELD(tables, PREFIXES), 2))
		return false;
	for (int i = 0; i < TABLES_FIELDS; i++)
		view->table[i] = FIELD(tables, i);
	view->is_packed = FIELD(shape, IS_PACKED) == Py_True;
	view->slot = FIELD(shape, SLOT) == Py_None ? -1 : INTEGER(shape, SLOT);
	view->until = REAL(tables, UNTIL);
	view->clock_offset = REAL(tables, CLOCK_OFFSET);
	view->hosts_until = REAL(tables, HOSTS_UNTIL);
	view->least_route = INTEGER(tables, LEAST_ROUTE);
	view->least_address = INTEGER(tables, LEAST_ADDRESS);
	view->lid_mask = INTEGER(tables, LID_MASK);
	view->exception_count = PyTuple_Size(view->table[EXCEPTIONS]);
	view->has_other_routes = PyDict_Size(view->table[HAS_OTHER_ROUTES]);
	view->template = -1;
	return !PyErr_Occurred() && read_bytes(FIELD(view->table[PREFIXES], 0), &view->prefixes[0]) &&
	       read_bytes(FIELD(view->table[PREFIXES], 1), &view->prefixes[1]) &&
	       read_buffers(view, finder);
}

static bool open_view(struct view *view, Finder *finder, PyObject *layouts, struct span request)
{
	close_view(view);

	OWNED found = find_shape(view, layouts, request);
	if (!found)
		return false;
	Py_INCREF(found);
	if (!PyTuple_Check(found)) { /* the shape depends on the destination */
		OWNED destination = PyBytes_FromStringAndSize(request.data + view->start,
							      view->end - view->start);

		view->shape = destination ? PyObject_CallFunctionObjArgs(found, destination, NULL) : NULL;
		return view->shape != Py_None && read_tables(view, finder);
	}
	Py_INCREF(view->shape = found);
	if (!read_tables(view, finder))
		return false;
	if (request.size <= LONGEST_REQUEST)
		memcpy(view->request, request.data, view->size = request.size);
	return true;
}

static bool has_shape(const struct view *view, struct span request)
{
	const char *ours = view->request, *theirs = request.data;

	return view->size && request.size == view->size && !memcmp(ours, theirs, TID_START) &&
	       !memcmp(ours + TID_END, theirs + TID_END, view->start - TID_END) &&
	       !memcmp(ours + view->end, theirs + view->end, view->size - view->end);
}

/* Finding a hit. */

static PyObject *make_key(struct span start, struct span field)
{
	char bytes[LONGEST_KEY];
	struct span key = { bytes, 0 };

	if (!start.size || start.size + field.size > LONGEST_KEY)
		return fail("destination"), NULL;
	append(&key, start.data, start.size);
	if (start.data[0] != NAME)
		append(&key, field.data, field.size);
	else
		for (char *c = field.data; c < field.data + field.size && *c; c++)
			bytes[key.size++] = *c >= 'A' && *c <= 'Z' ? *c - 'A' + 'a' : *c;
	return PyBytes_FromStringAndSize(bytes, key.size);
}

static bool is_good_address(const struct view *view, PyObject *row, PyObject *listed, double now)
{
	PyObject *wanted[] = { names.state, names.sequence, names.expires, names.origin, names.listed };
	PyObject *got[5] = { NULL };
	bool is_good = true;

	for (int i = 0; i < 5 && is_good; i++)
		is_good = (got[i] = PyObject_GetAttr(row, wanted[i]));
	is_good = is_good && PyLong_AsLong(got[0]) == VALID &&
		  PyLong_AsLongLong(got[1]) >= view->least_address &&
		  now < PyFloat_AsDouble(got[2]) && got[3] != local_origin &&
		  PyObject_RichCompareBool(got[4], listed ? listed : Py_None, Py_EQ) == 1;
	for (int i = 0; i < 5; i++)
		Py_XDECREF(got[i]);
	return is_good;
}

/* The GID of a name or an IP address: a new reference, or NULL. */
static PyObject *find_gid(const struct view *view, PyObject *key, double now)
{
	for (Py_ssize_t i = 0; i < view->exception_count; i++)
		if (PySequence_Contains(FIELD(view->table[EXCEPTIONS], i), key))
			return NULL;

	PyObject *listed = PyDict_GetItemWithError(view->table[HOSTS], key);
	PyObject *row = PyDict_GetItemWithError(view->table[PINNED], key);

	if (row || (row = PyDict_GetItemWithError(view->table[LEARNT], key)))
		return is_good_address(view, row, listed, now) ? PyObject_GetAttr(row, names.gid) : NULL;
	if (now >= view->hosts_until)
		return NULL;
	Py_XINCREF(listed);
	return listed;
}

/* Each function that finds a LID gives 0 if there is none. */

static unsigned lid_of_guid(const struct view *view, const char *guid)
{
	const uint64_t *guids = (uint64_t *)view->guids.data, *first = guids;
	Py_ssize_t count = view->guids.size / GUID_SIZE;
	uint64_t wanted;

	memcpy(&wanted, guid, GUID_SIZE);
	wanted = be64toh(wanted);
	/* A binary search with no branch on the data, which the CPU could not predict. */
	for (Py_ssize_t left = count; left > 1; left -= left / 2)
		first += first[left / 2] <= wanted ? left / 2 : 0;
	return count && *first == wanted ? ((uint16_t *)view->lids.data)[first - guids] : 0;
}

static unsigned lid_of_address(const struct view *view, PyObject *key, double now)
{
	OWNED found = find_gid(view, key, now);
	struct span gid;

	if (!read_bytes(found, &gid) || gid.size != GID_SIZE)
		return 0;
	for (const struct span *prefix = view->prefixes; prefix < view->prefixes + 2; prefix++)
		if (prefix->size == GID_SIZE - GUID_SIZE && !memcmp(gid.data, prefix->data, prefix->size))
			return lid_of_guid(view, gid.data + prefix->size);
	return 0;
}

static unsigned find_lid(const struct view *view, struct span field, PyObject *key, double now)
{
	char kind = view->key_start.data[0];

	if (kind == GID)
		return field.size == GUID_SIZE ? lid_of_guid(view, field.data) : fail("GUID");
	if (kind != LID)
		return lid_of_address(view, key, now);
	if (field.size != 2)
		return fail("LID");

	unsigned lid = (uint8_t)field.data[0] << 8 | (uint8_t)field.data[1];
	if (!view->has_other_routes)
		return lid;

	OWNED base = PyLong_FromLongLong(lid & view->lid_mask);
	return base && !PySequence_Contains(view->table[HAS_OTHER_ROUTES], base) ? lid : 0;
}

/* False if the shape has no reply for a path with this template. */
static bool read_parts(struct view *view, Finder *finder, int number)
{
	PyObject *template = PyList_GetItem(view->table[TEMPLATES], number);
	Py_ssize_t size = TID_SIZE + GUID_SIZE + 2;

	view->template = -1;
	Py_CLEAR(view->parts);
	view->parts = template ? PyObject_GetItem(FIELD(view->shape, REPLIES), template) : NULL;
	/* That may have run Python code, to make the reply. */
	if (view->parts == Py_None || !has_fields(view->parts, 4) || !read_buffers(view, finder))
		return false;
	for (int i = 0; i < 4; size += view->part[i++].size)
		if (!read_bytes(FIELD(view->parts, i), &view->part[i]))
			return false;
	view->template = number;
	return size <= LONGEST_REPLY || fail("reply");
}

/* Writes the reply from the packed row at this LID, if that may be served. */
static bool reply_from_row(struct view *view, Finder *finder, unsigned lid, char *tid, double now,
			   struct span *reply)
{
	struct row row;
	double expires;

	if ((lid + 1) * sizeof(row) > (size_t)view->rows.size)
		return false;
	memcpy(&row, view->rows.data + lid * sizeof(row), sizeof(row));
	uint64_t bits = le64toh(row.expires);
	memcpy(&expires, &bits, sizeof(expires));
	if (row.state != VALID || (int64_t)le64toh(row.sequence) < view->least_route ||
	    !(now < expires + view->clock_offset))
		return false;
	if (le16toh(row.template) != view->template && !read_parts(view, finder, le16toh(row.template)))
		return false;

	char dlid[] = { lid >> 8, lid };
	struct span between[] = { { tid, TID_SIZE }, { row.guid, GUID_SIZE }, { dlid, 2 }, { dlid, 0 } };

	for (int i = 0; i < 4; i++) {
		append(reply, view->part[i].data, view->part[i].size);
		append(reply, between[i].data, between[i].size);
	}
	return true;
}

static bool reply_from_look_up(PyObject *shape, PyObject *key, char *tid, double now,
			       struct span *reply)
{
	OWNED id = PyBytes_FromStringAndSize(tid, TID_SIZE);
	OWNED made = id ? PyObject_CallFunction(FIELD(shape, LOOK_UP), "OOd", key, id, now) : NULL;
	struct span bytes;

	if (made == Py_None)
		return false;
	if (!read_bytes(made, &bytes) || bytes.size > LONGEST_REPLY)
		return fail("reply");
	append(reply, bytes.data, bytes.size);
	return true;
}

static bool count_entry(PyObject *hits, PyObject *key)
{
	PyObject *before = PyDict_GetItemWithError(hits, key);
	long long count = before ? PyLong_AsLongLong(before) : 0;
	OWNED after = PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(count + 1ULL);

	return after && !PyDict_SetItem(hits, key, after);
}

static bool count_in(struct span counts, long long slot)
{
	if (slot < 0 || slot >= counts.size / (Py_ssize_t)sizeof(uint64_t))
		return fail("slot");
	((uint64_t *)counts.data)[slot]++;
	return true;
}

/* `reply` starts empty, with room for LONGEST_REPLY. False for a miss, or with an exception. */
static bool answer(Finder *finder, struct view *view, PyObject *layouts, struct span request,
		   long long slot, double now, struct span *reply)
{
	if (!(has_shape(view, request) || open_view(view, finder, layouts, request)) || now >= view->until)
		return false;

	struct span field = { request.data + view->start, view->end - view->start };
	char *tid = request.data + TID_START;
	OWNED key = make_key(view->key_start, field);
	unsigned lid = key && view->is_packed ? find_lid(view, field, key, now) : 0;

	if (lid && !PyErr_Occurred() && reply_from_row(view, finder, lid, tid, now, reply)) {
		if (!count_entry(view->table[HITS], key))
			return false;
	} else {
		view->size = 0; /* Python code runs, so the next request opens the view again */
		if (PyErr_Occurred() || !reply_from_look_up(view->shape, key, tid, now, reply) ||
		    !read_buffers(view, finder))
			return false;
	}
	return count_in(view->endpoint_hits, 0) &&
	       count_in(view->caller_hits, view->slot < 0 ? slot : view->slot);
}

static PyObject *finder_answer(PyObject *self, PyObject *arguments)
{
	char bytes[LONGEST_REPLY];
	struct span request, reply = { bytes, 0 };
	PyObject *layouts, *asked;
	long long slot;
	double now;
	VIEW(view);

	if (!PyArg_ParseTuple(arguments, "O!OLd", &PyDict_Type, &layouts, &asked, &slot, &now) ||
	    !read_bytes(asked, &request))
		return NULL;
	if (answer((Finder *)self, &view, layouts, request, slot, now, &reply))
		return PyBytes_FromStringAndSize(reply.data, reply.size);
	if (PyErr_Occurred())
		return NULL;
	return new_none();
}

/* The loop. Its functions give the work for the server, or NULL to go on or for an exception. */

static PyObject *work(int fd, uint32_t events, const struct span *read)
{
	if (!read)
		return Py_BuildValue("iIO", fd, events, Py_None);
	return Py_BuildValue("iIN", fd, events, PyBytes_FromStringAndSize(read->data, read->size));
}

static bool try_answer(Loop *loop, struct view *view, PyObject *layouts, struct span request,
		       long long slot, double now, struct span *reply)
{
	if (answer(loop->finder, view, layouts, request, slot, now, reply))
		return true;
	close_view(view);
	if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
		PyErr_Clear(); /* the server tries again, and reports it */
	return false;
}

static void send_rest(Loop *loop, struct view *view, int fd, struct span reply, ssize_t sent)
{
	if (sent == reply.size)
		return;
	close_view(view);
	loop->ends = 0; /* the server may wake a task */
	sent = sent < 0 ? 0 : sent;
	PyObject *rest = PyBytes_FromStringAndSize(reply.data + sent, reply.size - sent);
	Py_XDECREF(PyObject_CallFunction(loop->send_rest, "iN", fd, rest));
}

static PyObject *serve_client(Loop *loop, struct view *view, int fd, uint32_t events, double now)
{
	char bytes[LONGEST_REPLY];
	struct span page, reply = { bytes, 0 };
	OWNED number = PyLong_FromLong(fd);
	PyObject *known = number ? PyDict_GetItemWithError(loop->plain, number) : NULL;

	if (!known)
		return number ? work(fd, events, NULL) : NULL;
	if (!has_fields(known, 2) || !read_buffer(loop->page, &page) ||
	    page.size < (READER + 1) * (Py_ssize_t)sizeof(uint64_t))
		return fail("inbox"), NULL;
	uint64_t inode = PyLong_AsUnsignedLongLong(FIELD(known, 0));
	long long slot = INTEGER(known, 1);
	if (PyErr_Occurred())
		return NULL;

	((volatile uint64_t *)page.data)[READER] = inode;
	struct span request = { page.data, recv(fd, page.data, READ_SIZE, 0) };
	if (request.size < 0 && (errno == EAGAIN || errno == EINTR))
		return NULL;
	if (request.size > 0 &&
	    try_answer(loop, view, loop->client_layouts, request, slot, now, &reply)) {
		*(volatile char *)page.data = 0; /* strikes the request from the journal */
		send_rest(loop, view, fd, reply, send(fd, reply.data, reply.size, MSG_NOSIGNAL));
		return NULL;
	}
	if (PyErr_Occurred())
		return NULL;
	if (request.size > 0 || PyDict_GetItem(loop->clients, number) != Py_None) {
		request.size = request.size < 0 ? 0 : request.size;
		return work(fd, events, &request);
	}
	if (!PyDict_DelItem(loop->clients, number) && !PyDict_DelItem(loop->plain, number))
		close(fd);
	return NULL;
}

static PyObject *serve_kernel(Loop *loop, struct view *view, int fd, double now)
{
	char asked[READ_SIZE], bytes[LONGEST_REPLY];
	struct sockaddr_nl kernel = { .nl_family = AF_NETLINK }, sender = kernel;
	socklen_t size = sizeof(sender);
	struct span request = { asked, 0 }, reply = { bytes, 0 };
	ssize_t count = recvfrom(fd, asked, READ_SIZE, 0, (struct sockaddr *)&sender, &size);

	if (count < 0)
		return errno == ENOBUFS ? work(fd, EPOLLIN, &request) : NULL;
	if (sender.nl_pid) /* a process; only the kernel has port ID 0 */
		return NULL;
	request.size = count;
	memset(asked + KERNEL_PADDING, 0, 2); /* see without_padding in shapes.py */
	if (!try_answer(loop, view, loop->kernel_layouts, request, 0, now, &reply))
		return PyErr_Occurred() ? NULL : work(fd, EPOLLIN, &request);
	count = sendto(fd, reply.data, reply.size, 0, (struct sockaddr *)&kernel, sizeof(kernel));
	send_rest(loop, view, fd, reply, count);
	return NULL;
}

static double monotonic(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

static bool may_follow_event(Loop *loop, int events_fd)
{
	for (int i = 0; i < loop->count; i++)
		if (loop->batch[i].data.fd == events_fd)
			return true;
	return loop->count == BATCH;
}

/* False once the time is up, or `stop_fd` is readable, or a signal has come. */
static bool wait_for_requests(Loop *loop, int stop_fd)
{
	struct pollfd watched[] = { { loop->epoll, POLLIN, 0 }, { stop_fd, POLLIN, 0 } };
	int count, milliseconds = -1;

	if (!isinf(loop->ends)) {
		double left = loop->ends - monotonic();

		milliseconds = left <= 0 ? 0 : (left < LONGEST_WAIT ? left : LONGEST_WAIT) * 1000 + 1;
	}
	Py_BEGIN_ALLOW_THREADS
	count = poll(watched, 2, milliseconds);
	Py_END_ALLOW_THREADS
	return count > 0 && !watched[1].revents;
}

static PyObject *loop_run(PyObject *self, PyObject *arguments)
{
	Loop *loop = (Loop *)self;
	PyObject *kernel, *found;
	double offset;
	int stop_fd, events_fd, kernel_fd = -1;

	if (!PyArg_ParseTuple(arguments, "ddiiO", &offset, &loop->ends, &stop_fd, &events_fd,
			      &kernel) ||
	    (kernel != Py_None && (kernel_fd = PyObject_AsFileDescriptor(kernel)) < 0))
		return NULL;
	do {
		if (!loop->count) {
			if (stop_fd >= 0 && !wait_for_requests(loop, stop_fd))
				break;

			int count = epoll_wait(loop->epoll, loop->batch, BATCH, 0);
			if (count < 0)
				return PyErr_SetFromErrno(PyExc_OSError);
			if (!count)
				break;
			loop->next = 0;
			loop->count = count;
			if (may_follow_event(loop, events_fd))
				return work(TAKE_EVENTS, 0, NULL);
		}

		double now = monotonic() + offset;
		VIEW(view); /* for one batch, since other threads may run between two */

		if (loop->count == 1 && !loop->next && loop->batch[0].data.fd == kernel_fd) {
			loop->count = 0;
			if ((found = serve_kernel(loop, &view, kernel_fd, now)) || PyErr_Occurred())
				return found;
		}
		while (loop->next < loop->count) {
			struct epoll_event ready = loop->batch[loop->next++];

			found = serve_client(loop, &view, ready.data.fd, ready.events, now);
			if (found || PyErr_Occurred())
				return found;
		}
		loop->count = 0;
	} while (monotonic() <= loop->ends);
	return new_none();
}

static PyObject *accept_client(PyObject *Py_UNUSED(module), PyObject *listener)
{
	struct ucred peer = { 0 };
	socklen_t size = sizeof(peer);
	int fd = PyObject_AsFileDescriptor(listener);

	if (fd < 0)
		return NULL;
	if ((fd = accept4(fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) < 0)
		return PyErr_SetFromErrno(PyExc_OSError);
	if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size)) {
		PyErr_SetFromErrno(PyExc_OSError);
		close(fd);
		return NULL;
	}
	return Py_BuildValue("iN", fd, PyBytes_FromStringAndSize((char *)&peer, sizeof(peer)));
}

/* The two types, and the module. Neither type is in a cycle once its server has stopped. */

static PyObject *finder_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
	PyObject *tables, *caller_hits;
	Finder *finder;

	if (!PyArg_ParseTuple(arguments, "OO", &tables, &caller_hits) ||
	    !(finder = (Finder *)PyType_GenericAlloc(type, 0)))
		return NULL;
	Py_INCREF(finder->tables = tables);
	Py_INCREF(finder->caller_hits = caller_hits);
	return (PyObject *)finder;
}

static PyObject *loop_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
	OWNED self = PyType_GenericAlloc(type, 0);
	Loop *loop = (Loop *)self;
	PyObject *epoll, *inbox;

	if (!self ||
	    !PyArg_ParseTuple(arguments, "O!O!O!OOO!O!O", finder_type, &loop->finder, &PyDict_Type,
			      &loop->client_layouts, &PyDict_Type, &loop->kernel_layouts, &epoll,
			      &inbox, &PyDict_Type, &loop->plain, &PyDict_Type, &loop->clients,
			      &loop->send_rest) ||
	    (loop->epoll = PyObject_AsFileDescriptor(epoll)) < 0 ||
	    !(loop->page = PyObject_GetAttrString(inbox, "page")))
		return NULL;
	Py_INCREF(loop->arguments = arguments);
	Py_INCREF(self);
	return self;
}

static void free_object(PyObject *self, PyObject *first, PyObject *second)
{
	PyObject *type = (PyObject *)Py_TYPE(self);

	Py_XDECREF(first);
	Py_XDECREF(second);
	PyObject_Free(self);
	Py_DECREF(type);
}

static void finder_free(Finder *self) { free_object((PyObject *)self, self->tables, self->caller_hits); }
static void loop_free(Loop *self) { free_object((PyObject *)self, self->arguments, self->page); }

static PyMethodDef finder_methods[] = { { "answer", finder_answer, METH_VARARGS, NULL }, { 0 } };
static PyMethodDef loop_methods[] = { { "run", loop_run, METH_VARARGS, NULL }, { 0 } };
static PyMethodDef functions[] = { { "accept", accept_client, METH_O, NULL }, { 0 } };

static PyType_Slot finder_slots[] = {
	{ Py_tp_new, finder_new }, { Py_tp_dealloc, finder_free }, { Py_tp_methods, finder_methods }, { 0 }
};
static PyType_Slot loop_slots[] = {
	{ Py_tp_new, loop_new }, { Py_tp_dealloc, loop_free }, { Py_tp_methods, loop_methods }, { 0 }
};
static PyType_Spec finder_spec = { "_hit_loop.Finder", sizeof(Finder), 0, Py_TPFLAGS_DEFAULT, finder_slots };
static PyType_Spec loop_spec = { "_hit_loop.Loop", sizeof(Loop), 0, Py_TPFLAGS_DEFAULT, loop_slots };
static PyModuleDef definition = { PyModuleDef_HEAD_INIT, .m_name = "_hit_loop", .m_size = -1, .m_methods = functions };

#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))

/* Raises ImportError in another release, whose modules may lack what this file takes from them. */
static int is_our_release(void)
{
	OWNED package = PyImport_ImportModule("ibacm");
	OWNED version = package ? PyObject_GetAttrString(package, "__version__") : NULL;

	if (version && PyUnicode_CompareWithASCIIString(version, IBACM_VERSION))
		PyErr_SetString(PyExc_ImportError, "this hit loop is for ibacm " IBACM_VERSION);
	return !PyErr_Occurred();
}

PyMODINIT_FUNC PyInit__hit_loop(void)
{
	OWNED module = is_our_release() ? PyModule_Create(&definition) : NULL;
	OWNED state = module ? PyImport_ImportModule("ibacm.cache.state") : NULL;
	OWNED origins = state ? PyObject_GetAttrString(state, "Origin") : NULL;
	OWNED loop_type = origins ? PyType_FromSpec(&loop_spec) : NULL;

	if (!loop_type || !(finder_type = PyType_FromSpec(&finder_spec)) ||
	    !(local_origin = PyObject_GetAttrString(origins, "LOCAL")) ||
	    !INTERN(gid) || !INTERN(origin) || !INTERN(state) || !INTERN(sequence) ||
	    !INTERN(expires) || !INTERN(listed) || PyObject_SetAttrString(module, "Loop", loop_type) ||
	    PyObject_SetAttrString(module, "Finder", finder_type) ||
	    PyModule_AddStringConstant(module, "VERSION", IBACM_VERSION))
		return NULL;
	Py_INCREF(module);
	return module;
}
