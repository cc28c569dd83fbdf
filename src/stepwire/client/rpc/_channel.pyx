"""The requests to one shard: they go out in order, and go out again on a new connection."""

from libc.errno cimport ECONNABORTED, ENOMEM, EPROTO
from libc.stdint cimport uint16_t, uint64_t
from libc.stdlib cimport free, realloc
from posix.uio cimport iovec

from csrc.base cimport Node
from csrc.shard cimport apply_patch, patch_bytes_max
from stepwire.client.rpc._call cimport (
    Cursor, Piece, ShardRequest, Shape, Stage, count_pieces, float_bytes, take_rows
)
from stepwire.wire._codes cimport Op
from stepwire.wire.native cimport (
    IS_PLACED, KEY_BYTES, NAMES_BASE, Frame, Section, WireHeader, directory_bytes, encode_directory
)

cdef enum:
    # After a channel has moved this much, the other shards get their turn.
    TURN_BYTES = 1 << 20
    # Room for a reply grows by this much as it arrives, since its length is only the peer's word.
    GROWTH_BYTES = 16 << 20


cdef class Channel:
    """The driver's lock guards a channel. `usable` is false with no link, or a failed one."""

    def __cinit__(self):
        self.unsent.init(NULL)
        self.sent.init(NULL)
        self.orphans.init(NULL)
        self.offer.node.init(&self.offer)
        self.offer.shape, self.offer.frame.op = Shape.BYTES, <uint16_t>Op.SHARE_AREA

    def __dealloc__(self):
        free(self.offer.reply)

    cdef void enqueue(self, ShardRequest* request) noexcept nogil:
        self.last_request += 1
        request.frame.request = self.last_request
        restart(request)
        self.unsent.append(&request.node)

    cdef void withdraw(self, ShardRequest* request) noexcept nogil:
        """Stops using the request's memory. Any more of its reply is discarded."""
        if self.usable and request == self.unsent.first():
            self.link.stop_borrowing()
        if request == self.receiving:
            self.receiving = NULL
        self.close_places(request)
        request.node.leave()

    cdef void requeue(self, ShardRequest* request) noexcept nogil:
        self.withdraw(request)
        self.enqueue(request)

    cdef void abandon(self, ShardRequest* request) noexcept nogil:
        """Withdraws a request that has no answer, whose arrays the server may yet use."""
        cdef Piece* piece = request.pieces
        if self.close_places(request):
            # The server may still write with their keys, which a later place could be given.
            self.link.failure = ECONNABORTED
        self.withdraw(request)
        while request.in_place and not self.area.is_pinned and piece != request.pieces_end:
            if not self.area.detach(piece.floats, float_bytes(piece)) and self.usable:
                self.link.failure = ENOMEM
            piece += 1
        request.in_place = False

    cdef void orphan(self, ShardRequest* request) noexcept nogil:
        """As abandon(), for memory that nobody else uses. It is free once it has left `orphans`."""
        self.withdraw(request)
        if request.in_place:
            self.orphans.append(&request.node)

    cdef void forget_old_link(self) noexcept nogil:
        """A server that has admitted a new link uses nothing that came on the one before."""
        cdef Node* node = self.unsent.next
        while node.owner:
            (<ShardRequest*>node.owner).in_place = False
            node = node.next
        while not self.orphans.alone():
            self.orphans.next.leave()

    cdef bint is_busy(self) noexcept nogil:
        if not self.usable:
            return False
        return not self.unsent.alone() or not self.sent.alone() or self.link.unsent_bytes()

    cdef bint pump(self) noexcept nogil:
        """Writes and reads what it can without waiting. True if anything happened."""
        cdef uint64_t before = self.link.moved_bytes
        cdef bint received = False
        self.send()
        cdef uint64_t end = self.link.moved_bytes + TURN_BYTES
        while self.is_busy() and self.link.moved_bytes < end and self.receive():
            received = True
        if self.link.failure:
            self.rewind()
            return True
        return received or self.link.moved_bytes != before

    cdef int prepare_sleep(self) noexcept nogil:
        if not self.unsent.alone() and not self.link.unsent_bytes():
            return 0
        return self.link.prepare_sleep()

    cdef void send(self) noexcept nogil:
        cdef uint64_t end = self.link.moved_bytes + TURN_BYTES
        cdef ShardRequest* request
        while self.link.flush() and not self.unsent.alone():
            request = <ShardRequest*>self.unsent.first()
            frames = request.header.chunks if request.shape == Shape.SUBMIT else 1
            if request.frames_sent == frames:
                request.stage = Stage.SENT
                self.sent.append(&request.node)
            elif self.link.moved_bytes < end:
                self.post_frame(request)
                request.frames_sent += 1
            else:
                return

    cdef void post_frame(self, ShardRequest* request) noexcept nogil:
        cdef iovec body = iovec(<void*>request.body, request.body_bytes)
        if request.shape == Shape.BYTES:
            self.link.post_borrowed(request.frame, NULL, &body, 1)
            return
        cdef Frame frame = request.frame
        if request.base:
            frame.status, body = NAMES_BASE, iovec(&request.base, sizeof(request.base))
            self.link.post_borrowed(frame, &request.header, &body, 1)
            return
        if not request.frames_sent:
            request.in_place = self.may_use_area(request)
        if request.shape == Shape.PULL:
            self.post_pieces(request, request.pieces, count_pieces(request))
        else:
            self.post_chunk(request)

    cdef bint may_use_area(self, const ShardRequest* request) noexcept nogil:
        """The first request that could use the area offers it to the server, and is copied."""
        if self.area is None or not self.area.holds_all(request):
            return False
        if self.area.is_pinned:
            if request.shape == Shape.PULL:
                return self.open_places(request)
            # The frames stay as they are, and the card reads their gradients from the array.
            self.link.stream.pin_area(self.area.own.base(), self.area.never_used)
            return False
        if self.offer.stage == Stage.NEW:
            if self.link.stream.offer_area(self.area.own.fd()):
                self.enqueue(&self.offer)
            else:
                self.offer.stage = Stage.CANCELLED
        return self.offer.stage == Stage.ANSWERED and not self.offer.status

    cdef bint open_places(self, const ShardRequest* request) noexcept nogil:
        """Fills `places`, to let the server's card write a pull's rows. False if all are 0."""
        cdef size_t n, count = count_pieces(request)
        cdef bint has_any = False
        if not self.places.reserve(count + 1):
            self.link.failure = ENOMEM
            return False
        cdef uint64_t* places = self.places.data()
        for n in range(count):
            places[n] = self.link.stream.open_place(
                request.frame.request, request.pieces[n].floats, float_bytes(&request.pieces[n])
            )
            has_any |= places[n] != 0
        return has_any

    cdef bint close_places(self, const ShardRequest* request) noexcept nogil:
        """True if any was open."""
        return (
            request.in_place and self.usable
            and self.link.stream.close_places(request.frame.request)
        )

    cdef void post_chunk(self, ShardRequest* request) noexcept nogil:
        if not self.outgoing.reserve(count_pieces(request)):
            self.link.failure = ENOMEM
            return
        cdef Piece* pieces = self.outgoing.data()
        cdef size_t room = request.chunk_bytes
        cdef size_t count = take_rows(request, &request.cursor, &room, pieces)
        request.header.chunk = request.frames_sent
        self.post_pieces(request, pieces, count)

    cdef void post_pieces(
        self, const ShardRequest* request, const Piece* pieces, size_t count
    ) noexcept nogil:
        """Posts a directory and keys, and then the floats' places or a step's gradients."""
        if not self.list_keys(pieces, count, request.in_place):
            return
        cdef const WireHeader* header = &request.header if request.header.session else NULL
        cdef iovec* sources = self.sources.data()
        cdef uint64_t* places = self.places.data()
        cdef size_t n, listed = 1 + count
        if request.in_place:
            if not self.area.is_pinned:
                for n in range(count):
                    places[n] = pieces[n].floats - self.area.own.base() if pieces[n].rows else 0
            places[count] = request.peak
            sources[listed] = iovec(places, (count + 1) * sizeof(uint64_t))
            listed += 1
        elif request.shape == Shape.SUBMIT:
            for n in range(count):
                sources[listed + n] = iovec(pieces[n].floats, float_bytes(&pieces[n]))
            listed += count
        self.link.post_borrowed(request.frame, header, sources, listed)

    cdef bint list_keys(self, const Piece* pieces, size_t count, bint in_place) noexcept nogil:
        """Starts `sources` with a directory and each piece's keys. False if the link has failed."""
        cdef size_t n, size = directory_bytes(count)
        if not (
            self.sections.reserve(count) and self.directory.reserve(size)
            and self.sources.reserve(2 + 2 * count) and self.places.reserve(count + 1)
        ):
            self.link.failure = ENOMEM
            return False
        cdef iovec* sources = self.sources.data()
        cdef Section* sections = self.sections.data()
        for n in range(count):
            sections[n] = Section(pieces[n].table, pieces[n].rows, pieces[n].learning_rate)
            sources[1 + n] = iovec(<void*>pieces[n].keys, pieces[n].rows * KEY_BYTES)
        encode_directory(sections, count, in_place, self.directory.data())
        sources[0] = iovec(self.directory.data(), size)
        return True

    cdef bint receive(self) noexcept nogil:
        """True if a whole frame has been dealt with."""
        cdef bint begins = not self.link.in_frame
        if begins:
            if not self.link.receive_header():
                return False
            self.receiving = self.find(self.link.frame.request)
        if not self.receiving:
            return self.link.receive_body(NULL)
        if self.receiving.shape != Shape.PULL or self.link.frame.status:
            return self.receive_reply(self.receiving)
        if self.receiving.in_place and not self.area.is_pinned:
            return self.receive_in_place(self.receiving)
        if begins:
            self.plan_rows(self.receiving)
        return self.next_target != NULL and self.receive_rows(self.receiving)

    cdef ShardRequest* find(self, uint64_t id) noexcept nogil:
        cdef ShardRequest* request = with_id(&self.sent, id)
        if request:
            return request
        if request := with_id(&self.orphans, id):
            request.node.leave()
            return NULL
        # A step can be refused before all of it has gone out.
        request = <ShardRequest*>self.unsent.first()
        return request if request and request.frame.request == id else NULL

    cdef bint receive_reply(self, ShardRequest* request) noexcept nogil:
        cdef size_t length = self.link.frame.length
        cdef size_t room = min(length, (self.link.body_read // GROWTH_BYTES + 1) * GROWTH_BYTES)
        cdef char* body = <char*>realloc(request.reply, room + 1)
        if not body:
            self.link.failure = ENOMEM
            return False
        request.reply = body
        if not self.link.receive_up_to(body, room):
            return False
        request.reply_bytes = length
        if request.base:  # The server may have lost the base. Any other refusal will come again.
            request.base = 0
            self.requeue(request)
            self.send()
        else:
            self.conclude(request)
        return True

    cdef bint receive_in_place(self, ShardRequest* request) noexcept nogil:
        if self.link.frame.length:
            self.link.failure = EPROTO
            return False
        self.link.receive_body(NULL)
        if self.area.holds_all(request):
            self.conclude(request)
        else:  # The array shares a page with one that was abandoned, so it has not got the rows.
            self.requeue(request)
        return True

    cdef void plan_rows(self, ShardRequest* request) noexcept nogil:
        """Sets where the frame's rows go. If nowhere, the link has failed."""
        cdef size_t n, count = count_pieces(request)
        cdef size_t length = self.link.frame.length, patched = self.link.frame.tag
        cdef size_t room = patched or length
        self.next_target = NULL
        if not (self.incoming.reserve(count) and self.targets.reserve(count + 1)):
            self.link.failure = ENOMEM
            return
        cdef Piece* pieces = self.incoming.data()
        cdef iovec* targets = self.targets.data()
        count = take_rows(request, &request.cursor, &room, pieces)
        if room or (patched and (not request.base or length > patch_bytes_max(patched))):
            self.link.failure = EPROTO
        elif self.link.frame.table == IS_PLACED and (patched or not request.in_place):
            self.link.failure = EPROTO
        elif patched and not self.patch.reserve(length):
            self.link.failure = ENOMEM
        else:
            for n in range(count):
                targets[n] = iovec(pieces[n].floats, float_bytes(&pieces[n]))
            self.next_target, self.targets_end = targets, targets + count

    cdef bint receive_rows(self, ShardRequest* request) noexcept nogil:
        cdef size_t patched = self.link.frame.tag
        if self.link.frame.table == IS_PLACED:
            if not self.link.receive_body(NULL):
                return False
        elif not patched:
            if not self.link.receive_into(&self.next_target, self.targets_end):
                return False
        elif not self.link.receive_body(self.patch.data()):
            return False
        elif not apply_patch(self.patch.data(), self.link.frame.length, self.next_target, patched):
            self.link.failure = EPROTO
            return False
        self.receiving = NULL
        if request.cursor.piece == request.pieces_end:
            self.conclude(request)
        return True

    cdef void conclude(self, ShardRequest* request) noexcept nogil:
        self.withdraw(request)
        request.reply_tag = self.link.frame.tag
        request.status, request.stage = self.link.frame.status, Stage.ANSWERED

    cdef void rewind(self) noexcept nogil:
        """Readies every unanswered request to go out again from its start, in the same order."""
        cdef ShardRequest* request
        if self.usable:
            self.link.stream.close_places(0)
        self.usable = False
        self.receiving = NULL
        self.offer.node.leave()
        self.offer.stage = Stage.NEW
        while not self.unsent.alone():
            self.sent.append(self.unsent.next)
        while not self.sent.alone():
            request = <ShardRequest*>self.sent.first()
            restart(request)
            self.unsent.append(&request.node)


cdef inline ShardRequest* with_id(Node* requests, uint64_t id) noexcept nogil:
    cdef Node* node = requests.next
    while node.owner and (<ShardRequest*>node.owner).frame.request != id:
        node = node.next
    return <ShardRequest*>node.owner


cdef inline void restart(ShardRequest* request) noexcept nogil:
    request.stage, request.frames_sent, request.cursor = Stage.QUEUED, 0, Cursor(request.pieces, 0)
