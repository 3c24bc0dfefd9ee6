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
enum { GUID_SIZE = 8, GID_SIZE = 16, LONGEST_KEY = 80, LONGEST_REPLY = 256 };

/* The fields of the tuples in shapes.py. */
enum { START, END, SHAPES, SPLIT, LAYOUT_FIELDS };
enum { KEY_START, IS_PACKED, CACHE, COUNTERS, SLOT, REPLIES, LOOK_UP, SHAPE_FIELDS };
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

static PyObject *finder_type, *local_origin, *one;
static struct { PyObject *hits, *gid, *origin, *state, *sequence, *expires, *listed; } names;

/* Reading Python objects. After a failure an exception is set, and the callers give up. */

static void release(PyObject **object) { Py_XDECREF(*object); }
#define OWNED __attribute__((cleanup(release))) PyObject *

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

/* Finding a hit. */

/* A new reference, or NULL. `field` becomes the request's destination. */
static PyObject *find_shape(PyObject *layouts, struct span request, struct span *field)
{
	OWNED length = PyLong_FromSsize_t(request.size);
	PyObject *list = length ? PyDict_GetItemWithError(layouts, length) : NULL;

	for (Py_ssize_t i = 0; list && i < PyList_Size(list); i++) {
		PyObject *layout = PyList_GetItem(list, i), *shape;

		if (!has_fields(layout, LAYOUT_FIELDS))
			return NULL;
		long long start = INTEGER(layout, START), end = INTEGER(layout, END);
		if (start < TID_END || end < start || end > request.size)
			return fail("layout"), NULL;
		*field = (struct span){ request.data + start, end - start };

		OWNED key = PyBytes_FromStringAndSize(NULL, request.size - (TID_END - TID_START) - field->size);
		if (!key)
			return NULL;
		struct span rest = { PyBytes_AsString(key), 0 };
		append(&rest, request.data, TID_START);
		append(&rest, request.data + TID_END, start - TID_END);
		append(&rest, request.data + end, request.size - end);
		if (!(shape = PyDict_GetItemWithError(FIELD(layout, SHAPES), key))) {
			if (PyErr_Occurred())
				return NULL;
			continue;
		}
		Py_INCREF(shape);
		if (PyTuple_Check(shape))
			return shape;

		OWNED choose = shape;
		OWNED destination = PyBytes_FromStringAndSize(field->data, field->size);
		shape = destination ? PyObject_CallFunctionObjArgs(choose, destination, NULL) : NULL;
		if (shape == Py_None)
			Py_CLEAR(shape);
		return shape;
	}
	return NULL;
}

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

static bool is_good_address(PyObject *row, PyObject *listed, PyObject *tables, double now)
{
	PyObject *wanted[] = { names.state, names.sequence, names.expires, names.origin, names.listed };
	PyObject *got[5] = { NULL };
	bool is_good = true;

	for (int i = 0; i < 5 && is_good; i++)
		is_good = (got[i] = PyObject_GetAttr(row, wanted[i]));
	is_good = is_good && PyLong_AsLong(got[0]) == VALID &&
		  PyLong_AsLongLong(got[1]) >= INTEGER(tables, LEAST_ADDRESS) &&
		  now < PyFloat_AsDouble(got[2]) && got[3] != local_origin &&
		  PyObject_RichCompareBool(got[4], listed ? listed : Py_None, Py_EQ) == 1;
	for (int i = 0; i < 5; i++)
		Py_XDECREF(got[i]);
	return is_good;
}

/* The GID of a name or an IP address: a new reference, or NULL. */
static PyObject *find_gid(PyObject *tables, PyObject *key, double now)
{
	PyObject *exceptions = FIELD(tables, EXCEPTIONS);

	for (Py_ssize_t i = 0; i < PyTuple_Size(exceptions); i++)
		if (PySequence_Contains(FIELD(exceptions, i), key))
			return NULL;

	PyObject *listed = PyDict_GetItem(FIELD(tables, HOSTS), key);
	PyObject *row = PyDict_GetItem(FIELD(tables, PINNED), key);

	if (row || (row = PyDict_GetItem(FIELD(tables, LEARNT), key)))
		return is_good_address(row, listed, tables, now) ? PyObject_GetAttr(row, names.gid) : NULL;
	if (now >= REAL(tables, HOSTS_UNTIL))
		return NULL;
	Py_XINCREF(listed);
	return listed;
}

/* Each function that finds a LID gives 0 if there is none. */

static unsigned lid_of_guid(PyObject *tables, const char *guid)
{
	struct span guids, lids;
	uint64_t wanted;

	if (!read_buffer(FIELD(tables, GUIDS), &guids) || !read_buffer(FIELD(tables, LIDS), &lids))
		return 0;
	Py_ssize_t low = 0, high = guids.size / sizeof(uint64_t);
	if (lids.size != high * (Py_ssize_t)sizeof(uint16_t))
		return fail("index");
	memcpy(&wanted, guid, GUID_SIZE);
	wanted = be64toh(wanted);
	while (low < high) {
		Py_ssize_t middle = (low + high) / 2;
		uint64_t found = ((uint64_t *)guids.data)[middle];

		if (found == wanted)
			return ((uint16_t *)lids.data)[middle];
		if (found < wanted)
			low = middle + 1;
		else
			high = middle;
	}
	return 0;
}

static unsigned lid_of_address(PyObject *tables, PyObject *key, double now)
{
	OWNED found = find_gid(tables, key, now);
	PyObject *prefixes = FIELD(tables, PREFIXES);
	struct span gid, prefix;

	if (!read_bytes(found, &gid) || gid.size != GID_SIZE)
		return 0;
	for (int i = 0; i < 2 && read_bytes(FIELD(prefixes, i), &prefix); i++)
		if (prefix.size == GID_SIZE - GUID_SIZE && !memcmp(gid.data, prefix.data, prefix.size))
			return lid_of_guid(tables, gid.data + prefix.size);
	return 0;
}

static unsigned find_lid(PyObject *tables, char kind, struct span field, PyObject *key, double now)
{
	if (kind == GID)
		return field.size == GUID_SIZE ? lid_of_guid(tables, field.data) : fail("GUID");
	if (kind != LID)
		return lid_of_address(tables, key, now);
	if (field.size != 2)
		return fail("LID");

	unsigned lid = (uint8_t)field.data[0] << 8 | (uint8_t)field.data[1];
	OWNED base = PyLong_FromLongLong(lid & INTEGER(tables, LID_MASK));

	return base && !PySequence_Contains(FIELD(tables, HAS_OTHER_ROUTES), base) ? lid : 0;
}

/* Writes the reply from the packed row at this LID, if that may be served. */
static bool reply_from_row(PyObject *shape, PyObject *tables, unsigned lid, const char *tid,
			   double now, struct span *reply)
{
	struct span rows, part;
	struct row row;
	double expires;

	if (!read_buffer(FIELD(tables, ROWS), &rows) || (lid + 1) * sizeof(row) > (size_t)rows.size)
		return false;
	memcpy(&row, rows.data + lid * sizeof(row), sizeof(row));
	uint64_t bits = le64toh(row.expires);
	memcpy(&expires, &bits, sizeof(expires));
	if (row.state != VALID || (int64_t)le64toh(row.sequence) < INTEGER(tables, LEAST_ROUTE) ||
	    !(now < expires + REAL(tables, CLOCK_OFFSET)) || PyErr_Occurred())
		return false;

	PyObject *template = PyList_GetItem(FIELD(tables, TEMPLATES), le16toh(row.template));
	OWNED parts = template ? PyObject_GetItem(FIELD(shape, REPLIES), template) : NULL;
	char dlid[] = { lid >> 8, lid };
	struct span between[] = {
		{ (char *)tid, TID_END - TID_START }, { row.guid, GUID_SIZE }, { dlid, 2 }, { dlid, 0 }
	};

	if (parts == Py_None || !has_fields(parts, 4))
		return false;
	for (int i = 0; i < 4; i++) {
		if (!read_bytes(FIELD(parts, i), &part) ||
		    reply->size + part.size + between[i].size > LONGEST_REPLY)
			return fail("reply");
		append(reply, part.data, part.size);
		append(reply, between[i].data, between[i].size);
	}
	return true;
}

static bool reply_from_look_up(PyObject *shape, PyObject *key, const char *tid, double now,
			       struct span *reply)
{
	OWNED id = PyBytes_FromStringAndSize(tid, TID_END - TID_START);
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
	PyObject *before = PyDict_GetItem(hits, key);
	OWNED after = before ? PyNumber_Add(before, one) : PyLong_FromLong(1);

	return after && !PyDict_SetItem(hits, key, after);
}

static bool count_hit(Finder *finder, PyObject *shape, long long slot)
{
	OWNED before = PyObject_GetAttr(FIELD(shape, COUNTERS), names.hits);
	OWNED after = before ? PyNumber_Add(before, one) : NULL;
	struct span callers;

	if (!after || PyObject_SetAttr(FIELD(shape, COUNTERS), names.hits, after))
		return false;
	if (FIELD(shape, SLOT) != Py_None)
		slot = INTEGER(shape, SLOT);
	if (!read_buffer(finder->caller_hits, &callers) || slot < 0 ||
	    slot >= callers.size / (Py_ssize_t)sizeof(uint64_t))
		return fail("slot");
	((uint64_t *)callers.data)[slot]++;
	return true;
}

/* `reply` starts empty, with room for LONGEST_REPLY. False for a miss, or with an exception. */
static bool answer(Finder *finder, PyObject *layouts, struct span request, long long slot,
		   double now, struct span *reply)
{
	struct span field = { 0 }, key_start;
	OWNED shape = find_shape(layouts, request, &field);

	if (!shape || !has_fields(shape, SHAPE_FIELDS) || !read_bytes(FIELD(shape, KEY_START), &key_start))
		return false;

	OWNED tables = PyObject_GetItem(finder->tables, FIELD(shape, CACHE));
	if (!has_fields(tables, TABLES_FIELDS) || now >= REAL(tables, UNTIL) || PyErr_Occurred())
		return false;

	OWNED key = make_key(key_start, field);
	if (!key)
		return false;

	const char *tid = request.data + TID_START;
	bool is_packed = FIELD(shape, IS_PACKED) == Py_True;
	unsigned lid = is_packed ? find_lid(tables, key_start.data[0], field, key, now) : 0;

	if (lid && !PyErr_Occurred() && reply_from_row(shape, tables, lid, tid, now, reply))
		return count_entry(FIELD(tables, HITS), key) && count_hit(finder, shape, slot);
	return !PyErr_Occurred() && reply_from_look_up(shape, key, tid, now, reply) &&
	       count_hit(finder, shape, slot);
}

static PyObject *finder_answer(PyObject *self, PyObject *arguments)
{
	char bytes[LONGEST_REPLY];
	struct span request, reply = { bytes, 0 };
	PyObject *layouts, *asked;
	long long slot;
	double now;

	if (!PyArg_ParseTuple(arguments, "O!OLd", &PyDict_Type, &layouts, &asked, &slot, &now) ||
	    !read_bytes(asked, &request))
		return NULL;
	if (answer((Finder *)self, layouts, request, slot, now, &reply))
		return PyBytes_FromStringAndSize(reply.data, reply.size);
	if (PyErr_Occurred())
		return NULL;
	Py_RETURN_NONE;
}

/* The loop. Its functions give the work for the server, or NULL to go on or for an exception. */

static PyObject *work(int fd, uint32_t events, const struct span *read)
{
	if (!read)
		return Py_BuildValue("iIO", fd, events, Py_None);
	return Py_BuildValue("iIN", fd, events, PyBytes_FromStringAndSize(read->data, read->size));
}

static bool try_answer(Loop *loop, PyObject *layouts, struct span request, long long slot,
		       double now, struct span *reply)
{
	if (answer(loop->finder, layouts, request, slot, now, reply))
		return true;
	if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
		PyErr_Clear(); /* the server tries again, and reports it */
	return false;
}

static void send_rest(Loop *loop, int fd, struct span reply, ssize_t sent)
{
	if (sent == reply.size)
		return;
	loop->ends = 0; /* the server may wake a task */
	sent = sent < 0 ? 0 : sent;
	PyObject *rest = PyBytes_FromStringAndSize(reply.data + sent, reply.size - sent);
	Py_XDECREF(PyObject_CallFunction(loop->send_rest, "iN", fd, rest));
}

static PyObject *serve_client(Loop *loop, int fd, uint32_t events, double now)
{
	char bytes[LONGEST_REPLY];
	struct span page, reply = { bytes, 0 };
	OWNED number = PyLong_FromLong(fd);
	PyObject *known = number ? PyDict_GetItem(loop->plain, number) : NULL;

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
	if (request.size > 0 && try_answer(loop, loop->client_layouts, request, slot, now, &reply)) {
		*(volatile char *)page.data = 0; /* strikes the request from the journal */
		send_rest(loop, fd, reply, send(fd, reply.data, reply.size, MSG_NOSIGNAL));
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

static PyObject *serve_kernel(Loop *loop, int fd, double now)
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
	if (!try_answer(loop, loop->kernel_layouts, request, 0, now, &reply))
		return PyErr_Occurred() ? NULL : work(fd, EPOLLIN, &request);
	count = sendto(fd, reply.data, reply.size, 0, (struct sockaddr *)&kernel, sizeof(kernel));
	send_rest(loop, fd, reply, count);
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

		if (loop->count == 1 && !loop->next && loop->batch[0].data.fd == kernel_fd) {
			loop->count = 0;
			if ((found = serve_kernel(loop, kernel_fd, now)) || PyErr_Occurred())
				return found;
		}
		while (loop->next < loop->count) {
			struct epoll_event ready = loop->batch[loop->next++];

			found = serve_client(loop, ready.data.fd, ready.events, now);
			if (found || PyErr_Occurred())
				return found;
		}
		loop->count = 0;
	} while (monotonic() <= loop->ends);
	Py_RETURN_NONE;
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
	    !(local_origin = PyObject_GetAttrString(origins, "LOCAL")) || !(one = PyLong_FromLong(1)) ||
	    !INTERN(hits) || !INTERN(gid) || !INTERN(origin) || !INTERN(state) || !INTERN(sequence) ||
	    !INTERN(expires) || !INTERN(listed) || PyObject_SetAttrString(module, "Loop", loop_type) ||
	    PyObject_SetAttrString(module, "Finder", finder_type) ||
	    PyModule_AddStringConstant(module, "VERSION", IBACM_VERSION))
		return NULL;
	Py_INCREF(module);
	return module;
}
