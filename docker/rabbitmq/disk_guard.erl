%% Runs inside RabbitMQ, from before it boots, and halts it with status 75 when a write to its disk fails.
%% Whoever started it starts it again once there is room. docker/rabbitmq and the Python package have the same file.
%%
%% Left alone, the node lives on without the writer of its write-ahead log, and confirms nothing ever again.
%% RabbitMQ 3.10 also deletes that log after it has failed to copy it to the queues' own files, and so loses
%% confirmed messages. So each log file keeps a second name until the disk is seen to have had room.

%% The short-lived nodes that RabbitMQ starts run this too, and end here.
Folder = [_ | _] = os:getenv("DISK_GUARD_FOLDER").
os:unsetenv("DISK_GUARD_FOLDER").
%% Between two looks at the disk while no log is being copied. Whoever starts it on a large disk makes this longer.
Rest = list_to_integer(os:getenv("DISK_GUARD_REST_MS", "200")).

Files = fun(Pattern) -> [filename:join(Folder, Name) || Name <- filelib:wildcard(Pattern, Folder)] end.
Logs = fun() -> Files("*/quorum/*/*.wal") end.
Links = fun() -> Files("*/quorum/*/*.wal.kept") end.
Writers = [ra_log_wal, ra_log_segment_writer, ra_coordination_log_wal, ra_coordination_segment_writer].

Halt = fun() ->
    catch erlang:suspend_process(whereis(ra_log_segment_writer)),
    [file:rename(Link, filename:rootname(Link)) || Link <- Links()],
    erlang:halt(75, [{flush, false}])
end.

Block = binary:copy(<<1>>, 16384).
IsFull = fun() ->
    Written = case file:open(filename:join(Folder, ".probe"), [read, write, raw]) of
        {ok, Probe} ->
            Result = file:pwrite(Probe, 0, Block),
            file:position(Probe, 0), file:truncate(Probe), file:close(Probe),
            Result;
        Error -> Error
    end,
    lists:member(Written, [{error, enospc}, {error, edquot}])
end.

%% Has us told of each message that a process gets. It fails if someone else traces that process.
Listen = fun(Pid) -> (catch erlang:trace(Pid, true, ['receive'])) =:= 1 end.
Flush = fun Flush() -> receive {trace, _, _, _} -> Flush() after 0 -> ok end end.

%% A new log file begins with a message to a segment writer, and is looked for at the `Quick` turns that follow.
Watch = fun Watch(Watched, Heard, Quick) ->
    Running = [Pid || Name <- Writers, Pid <- [whereis(Name)], is_pid(Pid)],
    [monitor(process, Pid) || Pid <- Running -- Watched],
    Copiers = [whereis(ra_log_segment_writer), whereis(ra_coordination_segment_writer)],
    Hearing = [Pid || Pid <- Copiers, is_pid(Pid), lists:member(Pid, Heard) orelse Listen(Pid)],
    Flush(),
    Present = Logs(),
    [file:make_link(Log, Log ++ ".kept") || Log <- Present],
    %% In this order: only a log that was deleted before a write that succeeds was copied whole.
    Copied = [Link || Link <- Links(), not lists:member(filename:rootname(Link), Present)],
    IsFull() andalso Halt(),
    [file:delete(Link) || Link <- Copied],
    IsQuick = Quick > 0 orelse Hearing =/= Heard orelse not lists:member(hd(Copiers), Hearing),
    Left = receive
        {'DOWN', _, _, _, Reason} -> lists:member(Reason, [normal, shutdown, noproc]) orelse Halt(), 10;
        {trace, _, _, _} when not IsQuick -> 10
    after if IsQuick -> 200; true -> Rest end ->
        case process_info(self(), message_queue_len) of {_, 0} -> max(Quick - 1, 0); _ -> 10 end
    end,
    Watch(Running, Hearing, if Hearing =:= Heard -> Left; true -> 10 end)
end.

%% RabbitMQ saves the name of a new quorum queue half a second late. After a crash in that time the queue is empty,
%% and waits for ever for an election that nobody calls.
Save = fun Save(Heard) ->
    Table = (catch dets:info(ra_directory_reverse, pid)),
    IsHeard = is_pid(Table) andalso (Table =:= Heard orelse Listen(Table)),
    catch dets:sync(ra_directory_reverse),
    Self = self(),
    Await = fun Await() ->
        receive
            {trace, _, _, {'$dets_call', Caller, _}} when Caller =/= Self -> ok;
            {trace, _, _, _} -> Await()
        after if IsHeard -> 3000; true -> 50 end -> ok
        end
    end,
    Await(),
    Flush(),
    Save(IsHeard andalso Table)
end.
spawn(fun() -> Save(false) end).

Elect = fun Elect() ->
    timer:sleep(3000),
    catch nodes() =:= [] andalso
        [catch ra:trigger_election({element(1, Row), node()})
         || Row <- ets:tab2list(ra_state), element(2, Row) =:= follower],
    Elect()
end.
spawn(Elect).

%% Each minute RabbitMQ 3.10 boots another Erlang, only so that it starts epmd. With this flag it would start none.
init:get_argument(start_epmd) =/= error andalso spawn(fun() ->
    timer:sleep(45000),
    catch supervisor:terminate_child(rabbit_sup, rabbit_epmd_monitor_sup)
end).

[file:delete(Link) || Link <- Links()].
%% A disk that fills during a boot can leave these empty, and the next boot would fail on them.
[file:delete(File) || File <- Files("*/msg_stores/vhosts/*/recovery.dets") ++ Files("*/*/*/*.dets"),
                      filelib:file_size(File) =:= 0].

%% RabbitMQ syncs a new quorum queue's folder, but not the list of queues. After a power cut it would delete the folder
%% of a queue that the list lacks, and 3.10 then fails to recover the other queues too. So the folders mend the list.
Relist = fun(Queues) ->
    List = filename:join(Queues, "names.dets"),
    Open = fun() -> dets:open_file(make_ref(), [{file, List}]) end,
    {ok, Table} = case Open() of
        {error, Reason} when element(1, Reason) =/= file_error -> file:delete(List), Open();
        Opened -> Opened
    end,
    Configs = [filename:join(Queues, Name) || Name <- filelib:wildcard("*/config", Queues)],
    %% Oldest first, in case a deleted queue of the same name has left its folder.
    [dets:insert(Table, {Name, Uid}) || {_, Config} <- lists:sort([{filelib:last_modified(C), C} || C <- Configs]),
                                        {ok, [#{id := {Name, _}, uid := Uid}]} <- [file:consult(Config)]],
    dets:close(Table)
end.
[catch Relist(Queues) || Queues <- Files("*/quorum/*"), filelib:is_dir(Queues)].

spawn_opt(fun() -> Watch([], [], 10) end, [{priority, high}]).
